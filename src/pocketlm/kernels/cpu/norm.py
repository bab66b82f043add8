"""The residual addition, its dropout and the next norm, in one pass."""

import math

from .kernel import Kernel, Team, inline, share
from .rows import add_into, clear
from .target import LANES
from .vector import Pointer, Vector, count_from, load, splat, store, total, uniform, where_less


@inline
def _drop(x: Vector, rate: float, seed: int, index: int) -> Vector:
    return where_less(uniform(seed, index), rate, 0, x * (1 / (1 - rate))) if rate > 0 else x


@Kernel
def add_norm(
    team: Team,
    stream: Pointer,
    update: Pointer,
    weight: Pointer,
    summed: Pointer,
    out: Pointer,
    scales: Pointer,
    rows: int,
    width: int,
    eps: float,
    centre: bool,
    dropout: float,
    seed: int,
) -> None:
    """summed = stream + dropout(update); out = weight * summed / rms. `centre` makes it a LayerNorm."""
    for row in share(team, rows):
        start = row * width
        sums, squares = splat(0), splat(0)
        for at in range(start, start + width, LANES):
            left = start + width - at
            x = _drop(load(update + at, left), dropout, seed, at)
            if stream is not None:
                x += load(stream + at, left)
            store(summed + at, x, left)
            sums += x
            squares += x * x
        mean = 0.0
        if centre:
            mean, squares = total(sums) / width, splat(0)
            for at in range(0, width, LANES):
                x = where_less(count_from(at), width, load(summed + (start + at), width - at) - mean, 0)
                squares += x * x
        scale = 1 / math.sqrt(total(squares) / width + eps)
        if scales is not None:
            scales[row] = scale
        for at in range(0, width, LANES):
            x = (load(summed + (start + at), width - at) - mean) * scale
            store(out + (start + at), x * load(weight + at, width - at), width - at)


@Kernel
def add_rms_norm_backward(
    team: Team,
    summed: Pointer,
    weight: Pointer,
    scales: Pointer,
    d_summed: Pointer,
    d_out: Pointer,
    d_stream: Pointer,
    d_update: Pointer,
    d_weights: Pointer,
    rows: int,
    width: int,
    dropout: float,
    seed: int,
) -> None:
    """`d_weights` has a row for each thread, at twice the width so that no two share a cache line."""
    d_weight = d_weights + team[0] * 2 * width
    clear(d_weight, width)
    for row in share(team, rows):
        start, scale = row * width, scales[row]
        along = splat(0)
        for at in range(0, width, LANES):
            left = width - at
            product = load(d_out + (start + at), left) * load(summed + (start + at), left) * scale
            add_into(d_weight + at, product, left)
            along += product * load(weight + at, left)
        shrink = total(along) * scale * scale / width
        for at in range(0, width, LANES):
            left, index = width - at, start + at
            d_x = (
                load(d_out + index, left) * load(weight + at, left) * scale
                - load(summed + index, left) * shrink
            )
            if d_summed is not None:
                d_x += load(d_summed + index, left)
            store(d_stream + index, d_x, left)
            store(d_update + index, _drop(d_x, dropout, seed, index), left)
