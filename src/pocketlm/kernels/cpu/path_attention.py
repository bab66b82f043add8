"""Attention where no token has many ancestors, as in a corpus trie.

Tokens come in depth-first order, so a stack with a place for each depth holds exactly a token's ancestors.
Rows are laid out as in `attention`, with as many key heads as query heads.
"""

import math

import numpy as np

from .kernel import Kernel, Team, inline, padded, round_up, share
from .rows import MASKED, add_into, clear, copy_scaled
from .target import LANES
from .vector import Pointer, count_from, exp, largest, load, maximum, splat, store, total, where_less

DEEPEST = 64


def scratch_size(size: int) -> int:
    """Floats that one thread needs."""
    return (5 * DEEPEST + 4) * padded(size, LANES) + 3 * DEEPEST


@inline
def _widen(source: Pointer, target: Pointer, size: int, scale: float) -> None:
    for at in range(0, size, LANES):
        store(target + at, load(source + at, size - at) * scale, LANES)


@inline
def _push_and_multiply(
    columns: Pointer, row: Pointer, by: Pointer, depth: int, size: int, line: Pointer
) -> None:
    """Put `row` in a stack that has a column for each depth, and take each column's product with `by`."""
    for at in range(0, depth + 1, LANES):
        sums, block = splat(0), columns + at * size
        for channel in range(size):
            column = where_less(count_from(at), depth, load(block + channel * LANES, LANES), row[channel])
            store(block + channel * LANES, column, LANES)
            sums += column * by[channel]
        store(line + at, sums, LANES)


@inline
def _softmax(line: Pointer, depth: int) -> float:
    """Scores become weights in place. Returns one over their sum."""
    peaks, masses = splat(MASKED), splat(0)
    for at in range(0, depth + 1, LANES):
        peaks = maximum(peaks, load(line + at, LANES))  # columns past the depth repeat the token's own
    for at in range(0, depth + 1, LANES):
        weight = where_less(depth, count_from(at), 0, exp(load(line + at, LANES) - largest(peaks)))
        store(line + at, weight, LANES)
        masses += weight
    return np.float32(1) / total(masses)


@inline
def _mix(rows: Pointer, weights: Pointer, depth: int, out: Pointer, size: int, scale: float) -> None:
    wide = round_up(size, LANES)
    for at in range(0, size, LANES):
        mixed = splat(0)
        for level in range(depth + 1):
            mixed += load(rows + (level * wide + at), LANES) * weights[level]
        store(out + at, mixed * scale, size - at)


@Kernel
def attend(
    team: Team,
    qkv: Pointer,
    depths: Pointer,
    out: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    batch: int,
    time: int,
    heads: int,
    size: int,
) -> None:
    wide, query, scale = (
        round_up(size, LANES),
        scratch + team[0] * scratch_stride,
        np.float32(1 / math.sqrt(size)),
    )
    key, key_columns, values = query + wide, query + 2 * wide, query + (2 + DEEPEST) * wide
    line = values + DEEPEST * wide
    for task in share(team, batch * heads):
        for token in range(task // heads * time, (task // heads + 1) * time):
            source, depth = qkv + (3 * token * heads + task % heads) * size, depths[token]
            _widen(source, query, size, scale)
            _widen(source + heads * size, key, size, 1)
            _widen(source + 2 * heads * size, values + depth * wide, size, 1)
            _push_and_multiply(key_columns, key, query, depth, size, line)
            _mix(
                values, line, depth, out + (token * heads + task % heads) * size, size, _softmax(line, depth)
            )


@Kernel
def attend_backward(
    team: Team,
    qkv: Pointer,
    depths: Pointer,
    d_out: Pointer,
    d_qkv: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    batch: int,
    time: int,
    heads: int,
    size: int,
) -> None:
    """A key's and a value's gradients gather on the stack, and are written when they leave it."""
    wide, query, scale = (
        round_up(size, LANES),
        scratch + team[0] * scratch_stride,
        np.float32(1 / math.sqrt(size)),
    )
    table, value, d_mixed, keys = DEEPEST * wide, query + wide, query + 2 * wide, query + 4 * wide
    key_columns, value_columns, d_keys, d_values = (
        keys + table,
        keys + 2 * table,
        keys + 3 * table,
        keys + 4 * table,
    )
    line, d_line, owners = keys + 5 * table, keys + (5 * table + DEEPEST), keys + (5 * table + 2 * DEEPEST)
    clear(d_keys, 2 * table)
    for task in share(team, batch * heads):
        first, head, height = task // heads * time, task % heads, 0
        for token in range(first, first + time + 1):
            depth = depths[token] if token < first + time else 0
            for level in range(depth, height):
                target = d_qkv + ((3 * (first + int(owners[level])) + 1) * heads + head) * size
                copy_scaled(d_keys + level * wide, target, size, 1.0)
                copy_scaled(d_values + level * wide, target + heads * size, size, 1.0)
                clear(d_keys + level * wide, wide)
                clear(d_values + level * wide, wide)
            if token == first + time:
                break
            start, height, owners[depth] = (3 * token * heads + head) * size, depth + 1, token - first
            _widen(qkv + start, query, size, scale)
            _widen(qkv + (start + heads * size), keys + depth * wide, size, 1)
            _widen(qkv + (start + 2 * heads * size), value, size, 1)
            _widen(d_out + (token * heads + head) * size, d_mixed, size, 1)
            _push_and_multiply(key_columns, keys + depth * wide, query, depth, size, line)
            _push_and_multiply(value_columns, value, d_mixed, depth, size, d_line)
            inverse_mass, means = _softmax(line, depth), splat(0)
            for at in range(0, height, LANES):
                means += load(line + at, LANES) * load(d_line + at, LANES)
            for at in range(0, height, LANES):
                weight = load(line + at, LANES) * inverse_mass
                store(line + at, weight, LANES)
                store(d_line + at, weight * (load(d_line + at, LANES) - total(means) * inverse_mass), LANES)
            _mix(keys, d_line, depth, d_qkv + start, size, scale)
            for at in range(0, size, LANES):
                own, pull = load(query + at, LANES), load(d_mixed + at, LANES)
                for level in range(height):
                    add_into(d_keys + (level * wide + at), own * d_line[level], LANES)
                    add_into(d_values + (level * wide + at), pull * line[level], LANES)
