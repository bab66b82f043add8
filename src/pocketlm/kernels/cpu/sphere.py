"""Queries and keys of H4 attention: from raw projections to unit points with a chamber bonus, and back.

A row of `qkv` holds each head's four query numbers, then each head's four key numbers. A head's `points` are
ROWS rows of `pitch` floats, a column for each token, so that one vector covers many tokens.
"""

from typing import Any, TypeAlias

from .kernel import Kernel, Team, inline, share
from .rows import add_into, sigmoid
from .target import LANES
from .vector import Pointer, Vector, load, splat, sqrt, store

QUERY, KEY, BIAS, ROWS = 0, 4, 8, 9
STEEPNESS = 3.0  # of a chamber's soft walls
OFFSET = 1e-6  # on the first coordinate, so that a zero vector has a direction too
Four: TypeAlias = Any  # a tuple of four vectors or scalars


@inline
def load_four(rows: Pointer, pitch: int, count: int) -> Four:
    return (
        load(rows, count),
        load(rows + pitch, count),
        load(rows + 2 * pitch, count),
        load(rows + 3 * pitch, count),
    )


@inline
def column(rows: Pointer, pitch: int) -> Four:
    return rows[0], rows[pitch], rows[2 * pitch], rows[3 * pitch]


@inline
def dot_four(x: Four, y: Four) -> Vector:
    return x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3]


@inline
def plus_scaled(x: Four, y: Four, scale: Vector) -> Four:
    return x[0] + y[0] * scale, x[1] + y[1] * scale, x[2] + y[2] * scale, x[3] + y[3] * scale


@inline
def scaled(x: Four, scale: Vector) -> Four:
    return x[0] * scale, x[1] * scale, x[2] * scale, x[3] * scale


@inline
def _store_four(rows: Pointer, pitch: int, x: Four, count: int) -> None:
    for axis in range(4):
        store(rows + axis * pitch, x[axis], count)


@inline
def _copy_four(
    source: Pointer, reading: tuple[int, int], target: Pointer, writing: tuple[int, int], count: int
) -> None:
    """Strides are (token, axis)."""
    for token in range(count):
        for axis in range(4):
            target[token * writing[0] + axis * writing[1]] = source[token * reading[0] + axis * reading[1]]


@inline
def _times(x: Four, matrix: Pointer, down: int, across: int) -> Four:
    """A row vector times a 4 by 4 matrix with the given strides."""
    first, second = dot_four(x, column(matrix, down)), dot_four(x, column(matrix + across, down))
    return (
        first,
        second,
        dot_four(x, column(matrix + 2 * across, down)),
        dot_four(x, column(matrix + 3 * across, down)),
    )


@inline
def _normalised(raw: Four) -> tuple[Four, Vector]:
    x = (raw[0] + OFFSET, raw[1], raw[2], raw[3])
    inverse = 1 / sqrt(dot_four(x, x) + 1e-30)
    return scaled(x, inverse), inverse


@inline
def _through_normalising(gradient: Four, point: Four, inverse: Vector) -> Four:
    return scaled(plus_scaled(gradient, point, 0 - dot_four(gradient, point)), inverse)


@inline
def _sides(key: Four, roots: Pointer) -> Four:
    a, b, c, d = scaled(_times(key, roots, 1, 4), STEEPNESS)
    return sigmoid(a), sigmoid(b), sigmoid(c), sigmoid(d)


@inline
def _membership(sides: Four, chamber: int) -> Vector:
    product = splat(1)
    for axis in range(4):
        product *= sides[axis] if chamber >> axis & 1 else 1 - sides[axis]
    return product


@Kernel
def place(
    team: Team,
    qkv: Pointer,
    nudges: Pointer,
    bonuses: Pointer,
    roots: Pointer,
    position: Pointer,
    points: Pointer,
    batch: int,
    time: int,
    heads: int,
    stride: int,
    pitch: int,
) -> None:
    """Fill the columns from `position[0]` on, or from the first if that is None."""
    for task in share(team, batch * heads):
        head, source = task % heads, qkv + (task // heads * time * stride + 4 * (task % heads))
        target = points + task * ROWS * pitch
        if position is not None:
            target = target + position[0]
        _copy_four(source, (stride, 1), target, (1, pitch), time)
        _copy_four(source + 4 * heads, (stride, 1), target + KEY * pitch, (1, pitch), time)
        for at in range(0, time, LANES):
            queries, keys, count = target + at, target + (KEY * pitch + at), time - at
            query, _ = _normalised(_times(load_four(queries, pitch, count), nudges + 16 * head, 4, 1))
            key, _ = _normalised(load_four(keys, pitch, count))
            sides, bias = _sides(key, roots), splat(0)
            for chamber in range(16):
                bias += _membership(sides, chamber) * bonuses[16 * head + chamber]
            _store_four(queries, pitch, query, count)
            _store_four(keys, pitch, key, count)
            store(target + (BIAS * pitch + at), bias, count)


@Kernel
def place_backward(
    team: Team,
    qk: Pointer,
    nudges: Pointer,
    bonuses: Pointer,
    roots: Pointer,
    d_points: Pointer,
    d_weights: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    batch: int,
    time: int,
    heads: int,
    stride: int,
    pitch: int,
) -> None:
    """`qk` is replaced by its gradient. `d_weights` is [batch, heads, 32, LANES]: nudge, then bonus."""
    raw = scratch + team[0] * scratch_stride
    for task in share(team, batch * heads):
        head, source = task % heads, qk + (task // heads * time * stride + 4 * (task % heads))
        nudge = nudges + 16 * head
        sums = d_weights + task * 32 * LANES
        incoming = d_points + task * ROWS * pitch

        _copy_four(source, (stride, 1), raw, (1, pitch), time)
        for at in range(0, time, LANES):
            x = load_four(raw + at, pitch, time - at)
            query, inverse = _normalised(_times(x, nudge, 4, 1))
            d_nudged = _through_normalising(load_four(incoming + at, pitch, time - at), query, inverse)
            for cell in range(16):
                add_into(sums + cell * LANES, x[cell // 4] * d_nudged[cell % 4], LANES)
            _store_four(raw + at, pitch, _times(d_nudged, nudge, 1, 4), LANES)
        _copy_four(raw, (1, pitch), source, (stride, 1), time)

        _copy_four(source + 4 * heads, (stride, 1), raw, (1, pitch), time)
        for at in range(0, time, LANES):
            key, inverse = _normalised(load_four(raw + at, pitch, time - at))
            sides, d_bias = _sides(key, roots), load(incoming + (BIAS * pitch + at), time - at)
            d_logits = scaled(sides, 0)
            for chamber in range(16):
                d_bonus = _membership(sides, chamber) * d_bias
                add_into(sums + (16 + chamber) * LANES, d_bonus, LANES)
                bits = (chamber & 1, chamber >> 1 & 1, chamber >> 2 & 1, chamber >> 3)
                away = (bits[0] - sides[0], bits[1] - sides[1], bits[2] - sides[2], bits[3] - sides[3])
                d_logits = plus_scaled(d_logits, away, d_bonus * bonuses[16 * head + chamber])
            d_key = load_four(incoming + (KEY * pitch + at), pitch, time - at)
            d_key = plus_scaled(d_key, _times(d_logits, roots, 4, 1), STEEPNESS)
            _store_four(raw + at, pitch, _through_normalising(d_key, key, inverse), LANES)
        _copy_four(raw, (1, pitch), source + 4 * heads, (stride, 1), time)
