"""The E8 lattice: its nearest point, and a code of four bytes for each point near the origin.

A point's code is its eight coordinates in a basis of the lattice, modulo 16. It decodes to the shortest point
with that code. Arrays hold LANES points side by side: [8, LANES] floats, or [4, LANES] bytes.
"""

from .kernel import Kernel, Team, inline, share
from .target import LANES
from .vector import Pointer, Vector, load, magnitude, maximum, rint, splat, stack_floats, store, where_less

MODULUS = 16
_POINTS = 8 * LANES


@inline
def _nearest_in_coset(x: Pointer, out: Pointer, shift: float) -> Vector:
    """The nearest integers with an even sum, plus `shift`. Returns the squared distance."""
    summed, worst, distance = splat(0), splat(0), splat(0)
    for axis in range(8):
        value = load(x + axis * LANES, LANES) - shift
        error = value - rint(value)
        summed, worst = summed + rint(value), maximum(worst, magnitude(error))
        distance += error * error
    # If the sum is odd, the first of the worst coordinates rounds the other way.
    odd = magnitude(summed - 2 * rint(summed * 0.5))
    distance += odd * (1 - 2 * worst)
    for axis in range(8):
        value = load(x + axis * LANES, LANES) - shift
        error = value - rint(value)
        moves = where_less(magnitude(error), worst, 0, odd)
        store(out + axis * LANES, rint(value) + shift + where_less(error, 0, 0 - moves, moves), LANES)
        odd -= moves
    return distance


@inline
def _nearest(x: Pointer, out: Pointer) -> None:
    other = stack_floats(_POINTS)
    whole, half = _nearest_in_coset(x, out, 0.0), _nearest_in_coset(x, other, 0.5)
    for at in range(0, _POINTS, LANES):
        store(out + at, where_less(half, whole, load(other + at, LANES), load(out + at, LANES)), LANES)


@Kernel
def nearest(team: Team, x: Pointer, out: Pointer, tiles: int) -> None:
    for tile in share(team, tiles):
        _nearest(x + tile * _POINTS, out + tile * _POINTS)


@inline
def _coordinate(codes: Pointer, axis: int) -> Vector:
    byte = load(codes + axis // 2 * LANES, LANES)
    return rint((byte - 7.5) * (1 / MODULUS)) if axis % 2 else byte  # the high half is a multiple of 16


@inline
def _decode(codes: Pointer, out: Pointer) -> None:
    """The basis is 2 e0, then e1 - e0 to e6 - e5, then all halves."""
    scaled, halves = stack_floats(_POINTS), _coordinate(codes, 7) * 0.5
    for axis in range(8):
        value = halves
        if axis < 7:
            value += _coordinate(codes, axis) * (1 if axis else 2)
        if axis < 6:
            value -= _coordinate(codes, axis + 1)
        store(scaled + axis * LANES, value * (1 / MODULUS), LANES)
    _nearest(scaled, out)
    for at in range(0, _POINTS, LANES):
        store(out + at, (load(scaled + at, LANES) - load(out + at, LANES)) * MODULUS, LANES)


@Kernel
def decode(team: Team, codes: Pointer, out: Pointer, tiles: int) -> None:
    for tile in share(team, tiles):
        _decode(codes + tile * 4 * LANES, out + tile * _POINTS)


@Kernel
def scan(
    team: Team, codes: Pointer, query: Pointer, dots: Pointer, squares: Pointer, groups: int, blocks: int
) -> None:
    """For [groups, blocks] of codes: each vector's product with the query, and with itself."""
    points = stack_floats(_POINTS)
    for group in share(team, groups):
        product, square = splat(0), splat(0)
        for block in range(blocks):
            _decode(codes + (group * blocks + block) * 4 * LANES, points)
            for axis in range(8):
                value = load(points + axis * LANES, LANES)
                product += value * query[8 * block + axis]
                square += value * value
        store(dots + group * LANES, product, LANES)
        store(squares + group * LANES, square, LANES)
