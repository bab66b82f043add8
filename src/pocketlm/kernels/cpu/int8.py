"""Products of int8 weights with int8 activations, for many tokens at a time.

A panel holds _VECTORS * LANES rows. It starts with what undoes the activations' offset, and goes on with a
vector for each four columns of each LANES rows.

Without VNNI, x86 sums products in int16, and widening them costs as much as making them. So each row's scale
is chosen such that the eight products in a 16-bit lane, over 16 columns, cannot overflow for any activations.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .integer_dots import NARROW, UNSIGNED_OFFSET, add_dots, as_bytes, no_sums, widened
from .kernel import Kernel, Team, inline, padded, round_up, share
from .quantise import int8_gain
from .target import LANES
from .vector import FLOATS, I32, I64, INTS, Pointer, broadcast, load, rint, store

GROUP = 16  # columns
_TOKENS, _VECTORS = (4, 4) if LANES == 16 else (2, 2) if NARROW else (4, 2)
_HEIGHT = _VECTORS * LANES
_BLOCK = 64  # tokens that are quantised together, and stay in cache while the panels stream past
_MOST_IN_A_LANE = 124  # of one sign: with eight roundings and activations up to 255, it stays under 2^15


def packed_shape(outputs: int, inputs: int) -> tuple[int, int, int]:
    return -(-outputs // _HEIGHT), 1 + padded(inputs, GROUP) // 4, _HEIGHT


def scratch_size(inputs: int) -> int:
    """Floats that one thread needs."""
    return _TOKENS * _HEIGHT + _BLOCK * (1 + padded(inputs, GROUP) // 4)


@inline
def _heaviest_lane(row: Pointer, inputs: int) -> float:
    heaviest = np.float32(1e-12)
    for first in range(0, inputs, GROUP):
        for half in (0, 2):
            signed = size = np.float32(0)
            for index in range(8):
                column = first + half + index // 2 * 4 + index % 2
                weight = row[column] if column < inputs else np.float32(0)
                signed, size = signed + weight, size + abs(weight)
            heaviest = max(heaviest, size + abs(signed))
    return float(heaviest) / 2


@Kernel
def pack(team: Team, weight: Pointer, panels: Pointer, scales: Pointer, outputs: int, inputs: int) -> None:
    """Quantise a float matrix into zeroed int32 `panels`."""
    length = (1 + round_up(inputs, GROUP) // 4) * _HEIGHT
    for output in share(team, outputs):
        row, lane = weight + output * inputs, panels + (output // _HEIGHT * length + output % _HEIGHT)
        gain, target, summed = _MOST_IN_A_LANE / _heaviest_lane(row, inputs), as_bytes(lane + _HEIGHT), 0
        for column in range(inputs):
            rounded = int(np.rint(row[column] * np.float32(gain)))
            target[(column >> 2) * 4 * _HEIGHT + (column & 3)] = rounded
            summed += rounded
        lane[0], scales[output] = -UNSIGNED_OFFSET * summed, 1 / gain


@intrinsic
def _tile(_typing: Any, panel: Any, x: Any, x_row: Any, groups: Any, out: Any) -> Any:
    """Writes [_TOKENS, _HEIGHT] sums."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        weights, x, x_row, groups, out = values
        weights, x = builder.bitcast(weights, INTS.as_pointer()), builder.bitcast(x, I32.as_pointer())

        def vector(base: ir.Value, index: int) -> ir.Value:
            return builder.load(builder.gep(base, [I64(index)]), align=4)

        cells = [(token, part) for token in range(_TOKENS) for part in range(_VECTORS)]
        totals = {cell: cgutils.alloca_once_value(builder, vector(weights, cell[1])) for cell in cells}
        with cgutils.for_range(builder, groups) as loop:
            step = builder.mul(loop.index, I64(GROUP // 4))
            group = builder.gep(weights, [builder.mul(builder.add(step, I64(1)), I64(_VECTORS))])
            sums = {cell: no_sums() if NARROW else builder.load(totals[cell]) for cell in cells}
            order = [(cell, quarter) for cell in cells for quarter in range(GROUP // 4)]
            for (token, part), quarter in order if NARROW else sorted(order, key=lambda item: item[1]):
                at = builder.add(builder.add(step, I64(quarter)), builder.mul(x_row, I64(token)))
                four = broadcast(builder, builder.load(builder.gep(x, [at])))
                sums[token, part] = add_dots(
                    builder, sums[token, part], four, vector(group, quarter * _VECTORS + part)
                )
                if quarter == GROUP // 4 - 1:
                    done, slot = widened(builder, sums[token, part]), totals[token, part]
                    builder.store(builder.add(builder.load(slot), done) if NARROW else done, slot)
        for index, cell in enumerate(cells):
            target = builder.gep(builder.bitcast(out, FLOATS.as_pointer()), [I64(index)])
            builder.store(builder.sitofp(builder.load(totals[cell]), FLOATS), target, align=4)

    return types.none(panel, x, types.int64, types.int64, out), emit


@Kernel
def linear(
    team: Team,
    x: Pointer,
    panels: Pointer,
    scales: Pointer,
    bias: Pointer,
    out: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    rows: int,
    inputs: int,
    outputs: int,
) -> None:
    """out = int8(x) Wᵀ + bias."""
    sums = scratch + team[0] * scratch_stride
    steps, quantised = sums + _TOKENS * _HEIGHT, sums + (_TOKENS * _HEIGHT + _BLOCK)
    pitch = round_up(inputs, GROUP) // 4
    # With few tokens the time goes to reading weights, so the threads divide those instead.
    by_token = rows >= _BLOCK * team[1] // 2
    mine = share(team if by_token else (0, 1), rows)
    for first in range(mine.start, mine.stop, _BLOCK):
        count = min(_BLOCK, mine.stop - first)
        for row in range(count):
            source, target = x + (first + row) * inputs, as_bytes(quantised + row * pitch)
            gain = int8_gain(source, inputs)
            steps[row] = 1 / gain
            for at in range(0, 4 * pitch, LANES):
                store(target + at, rint(load(source + at, inputs - at) * gain) + UNSIGNED_OFFSET, LANES)
        for panel in share((0, 1) if by_token else team, (outputs + _HEIGHT - 1) // _HEIGHT):
            for row in range(0, count, _TOKENS):
                _tile(
                    panels + panel * (1 + pitch) * _HEIGHT, quantised + row * pitch, pitch, pitch // 4, sums
                )
                for part in range(0, _HEIGHT, LANES):
                    column = panel * _HEIGHT + part
                    left = outputs - column
                    scale, offset = load(scales + column, left), load(bias + column, left)
                    for token in range(min(_TOKENS, count - row)):
                        y = load(sums + (token * _HEIGHT + part), LANES) * scale * steps[row + token] + offset
                        store(out + ((first + row + token) * outputs + column), y, left)
