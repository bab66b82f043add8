"""The residual addition, its dropout and the next norm, in one pass."""

import math

import numpy as np

from .kernel import Kernel, Team, inline, share
from .rows import add_into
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
    bias: Pointer,
    summed: Pointer,
    out: Pointer,
    scales: Pointer,
    rows: int,
    width: int,
    eps: float,
    dropout: float,
    seed: int,
) -> None:
    """summed = stream + dropout(update); out = weight * summed / rms. A `bias` makes it a LayerNorm.

    `scales` receives each row's 1 / rms and mean.
    """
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
        mean = np.float32(0)
        if bias is not None:
            mean, squares = total(sums) / np.float32(width), splat(0)
            for at in range(0, width, LANES):
                x = where_less(count_from(at), width, load(summed + (start + at), width - at) - mean, 0)
                squares += x * x
        scale = 1 / math.sqrt(total(squares) / width + eps)
        if scales is not None:
            scales[2 * row], scales[2 * row + 1] = scale, mean
        for at in range(0, width, LANES):
            x = (load(summed + (start + at), width - at) - mean) * scale * load(weight + at, width - at)
            store(out + (start + at), x if bias is None else x + load(bias + at, width - at), width - at)


@Kernel
def add_norm_backward(
    team: Team,
    summed: Pointer,
    weight: Pointer,
    bias: Pointer,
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
    """`d_weights` has three rows for each thread: weight, bias, and a gap between cache lines."""
    d_weight = d_weights + team[0] * 3 * width
    for row in share(team, rows):
        start, scale, mean = row * width, scales[2 * row], scales[2 * row + 1]
        along, level = splat(0), splat(0)
        for at in range(0, width, LANES):
            left = width - at
            d_y, gain = load(d_out + (start + at), left), load(weight + at, left)
            product = d_y * (load(summed + (start + at), left) - mean) * scale
            add_into(d_weight + at, product, left)
            along += product * gain
            if bias is not None:
                add_into(d_weight + (width + at), d_y, left)
                level += d_y * gain
        shrink = total(along) * scale * scale / width
        shift = 0.0 if bias is None else mean * shrink - total(level) * scale / width
        for at in range(0, width, LANES):
            left, index = width - at, start + at
            d_x = load(d_out + index, left) * load(weight + at, left) * scale + shift
            d_x -= load(summed + index, left) * shrink
            if d_summed is not None:
                d_x += load(d_summed + index, left)
            store(d_stream + index, d_x, left)
            store(d_update + index, _drop(d_x, dropout, seed, index), left)
