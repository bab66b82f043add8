"""BitLinear's two roundings."""

import numpy as np

from .kernel import Kernel, Team, inline, share
from .launch import run_on_threads
from .rows import peak_magnitude
from .target import LANES
from .vector import Pointer, load, magnitude, maximum, minimum, rint, splat, store, total


@inline
def int8_gain(x: Pointer, count: int) -> float:
    """What takes a row's largest magnitude to 127."""
    return np.float32(127) / peak_magnitude(x, count)


@Kernel
def round_activations(team: Team, x: Pointer, out: Pointer, rows: int, width: int) -> None:
    for row in share(team, rows):
        source, target = x + row * width, out + row * width
        gain = int8_gain(source, width)
        step = 1 / gain
        for at in range(0, width, LANES):
            store(target + at, rint(load(source + at, width - at) * gain) * step, width - at)


@Kernel
def round_weights(team: Team, weight: Pointer, out: Pointer, count: int) -> None:
    """One matrix to its scale times -1, 0 or 1. Every thread finds the scale, which spares a barrier."""
    absolute = 0.0
    for first in range(0, count, 64 * LANES):
        partial = splat(0)
        for at in range(first, min(count, first + 64 * LANES), LANES):
            partial += magnitude(load(weight + at, count - at))
        absolute += total(partial)
    scale = absolute / count + 1e-8
    for index in share(team, (count + LANES - 1) // LANES):
        at = index * LANES
        store(
            out + at, minimum(maximum(rint(load(weight + at, count - at) / scale), -1), 1) * scale, count - at
        )


def ternarise(weight: np.ndarray, parts: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Stacked float32 matrices as trits and a scale for each row, rounded by training's own kernel."""
    rounded = np.array(weight, np.float32, order="C")
    matrices = np.split(rounded, np.cumsum(parts)[:-1])
    for matrix in matrices:
        run_on_threads(round_weights.bind(matrix, matrix, matrix.size), 1)
    scales = [max(matrix.max(), -matrix.min()) for matrix in matrices]
    return (rounded > 0).view(np.int8) - (rounded < 0).view(np.int8), np.repeat(scales, parts)
