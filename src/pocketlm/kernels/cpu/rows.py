"""Small operations on one row, which kernels are built from."""

from .kernel import helper, inline
from .target import LANES
from .vector import (
    Pointer,
    Vector,
    count_from,
    exp,
    largest,
    load,
    magnitude,
    maximum,
    splat,
    store,
    total,
    where_less,
)

MASKED = -1e30  # a score that softmax turns into zero


@inline
def copy_scaled(source: Pointer, target: Pointer, count: int, scale: float) -> None:
    for at in range(0, count, LANES):
        store(target + at, load(source + at, count - at) * scale, count - at)


@inline
def clear(target: Pointer, count: int) -> None:
    for at in range(0, count, LANES):
        store(target + at, splat(0), count - at)


@inline
def add_into(target: Pointer, value: Vector, count: int) -> None:
    store(target, load(target, count) + value, count)


@inline
def dot(x: Pointer, y: Pointer, count: int) -> float:
    products = splat(0)
    for at in range(0, count, LANES):
        products += load(x + at, count - at) * load(y + at, count - at)
    return total(products)


@inline
def peak_magnitude(x: Pointer, count: int) -> float:
    peak = splat(1e-8)  # a floor, because callers divide by it
    for at in range(0, count, LANES):
        peak = maximum(peak, magnitude(load(x + at, count - at)))
    return largest(peak)


@inline
def load_scores(x: Pointer, count: int) -> Vector:
    return where_less(count_from(0), count, load(x, count), MASKED)


@inline
def peak_score(x: Pointer, count: int) -> float:
    peak = splat(MASKED)
    for at in range(0, count, LANES):
        peak = maximum(peak, load_scores(x + at, count - at))
    return largest(peak)


@inline
def exponentiate(x: Pointer, out: Pointer, count: int, peak: float, scale: float) -> float:
    """out = exp((x - peak) * scale), and its sum. `out` may be None."""
    mass = splat(0)
    for at in range(0, count, LANES):
        weight = where_less(count_from(at), count, exp((load(x + at, count - at) - peak) * scale), 0)
        mass += weight
        if out is not None:
            store(out + at, weight, count - at)
    return total(mass)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(0 - x))


@inline
def flushed(x: Vector) -> Vector:
    """A gradient that fades along a recurrence would end in denormals, which some CPUs handle very slowly."""
    return where_less(magnitude(x), 1e-25, 0, x)


@helper
def gather_rows(
    source: Pointer, stride: int, target: Pointer, wide: int, rows: int, width: int, scale: float
) -> None:
    """Copy rows to float32 rows of `wide`, a multiple of LANES, with zeros past `width`."""
    for row in range(rows):
        for at in range(0, wide, LANES):
            store(target + (row * wide + at), load(source + (row * stride + at), width - at) * scale, LANES)
