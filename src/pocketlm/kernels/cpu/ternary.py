"""Products of 2-bit weights with int8 activations, in integer SIMD.

A vector of codes holds four columns of 4 * LANES rows. Each 32-bit lane has a byte for each column, and each
byte has a 2-bit field for each of four rows. A mask makes a field into unsigned bytes, and one dot-product
instruction multiplies them with four broadcast activations. Codes are weight + 1, so the activations' sum
comes off at the end.

The same product serves int8 matrices: the four fields are then the base-4 digits of one row's weight + 128.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .integer_dots import NARROW, VNNI, add_dots, as_bytes, no_sums, widened
from .kernel import Kernel, Team, helper, inline, padded, round_up, share
from .quantise import int8_gain
from .target import LANES
from .vector import (
    FLOATS,
    I8,
    I32,
    I64,
    INTS,
    Pointer,
    broadcast,
    call,
    constant,
    load,
    rint,
    splat,
    store,
    total,
)

FIELDS = 4
COLUMN_STEP = 16  # matrices are padded to a multiple of this many columns
_TILE_TOKENS = 4 if LANES == 16 else 2
_PAIRWISE_STEPS = 32  # int16 holds 32 sums of two products of at most 3 * 127
_PREFETCH_BYTES = 2048
ROW_HEADER = 16  # floats before a quantised row: its scale and its sum


def _pack(fields: np.ndarray) -> np.ndarray:
    """[panels, FIELDS, LANES, columns] of codes to [panels, columns / 4, LANES] of lanes."""
    words = fields.view(np.uint32)
    return (words[:, 0] | words[:, 1] << 2 | words[:, 2] << 4 | words[:, 3] << 6).transpose(0, 2, 1)


def _pad(codes: np.ndarray, rows: int) -> np.ndarray:
    extra = [
        (0, padded(size, multiple) - size)
        for size, multiple in zip(codes.shape, (rows, COLUMN_STEP), strict=True)
    ]
    return np.pad(codes, extra) if any(after for _, after in extra) else np.ascontiguousarray(codes)


def pack_ternary(trits: np.ndarray) -> np.ndarray:
    codes = _pad((trits + 1).view(np.uint8), FIELDS * LANES)
    return _pack(codes.reshape(-1, FIELDS, LANES, codes.shape[1]))


def pack_int8(values: np.ndarray) -> np.ndarray:
    codes = _pad(values.view(np.uint8) ^ 128, LANES).view(np.uint32)
    return codes.reshape(-1, LANES, codes.shape[1]).transpose(0, 2, 1)


def _field(builder: ir.IRBuilder, codes: ir.Value, field: int) -> ir.Value:
    if VNNI:  # its sums are wide enough to do the shift once, at the end
        return builder.and_(codes, constant(INTS, 0x03030303 << 2 * field))
    return builder.and_(builder.lshr(codes, constant(INTS, 2 * field)), constant(INTS, 0x03030303))


def _field_sums(builder: ir.IRBuilder, sums: ir.Value, field: int) -> ir.Value:
    return builder.ashr(sums, constant(INTS, 2 * field)) if VNNI else widened(builder, sums)


def _tile(tokens: int, ways: int) -> Any:
    """The intrinsic for one panel and `tokens` activation rows. It writes [tokens, FIELDS, LANES] sums."""
    cells = [(token, field) for token in range(tokens) for field in range(FIELDS)]
    zero = no_sums()

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        codes, x, x_row, steps, out = values
        codes, x = builder.bitcast(codes, INTS.as_pointer()), builder.bitcast(x, I32.as_pointer())
        totals = {cell: cgutils.alloca_once_value(builder, constant(INTS, 0)) for cell in cells}
        run = I64(_PAIRWISE_STEPS if NARROW else 2**14)
        with cgutils.for_range_slice(builder, I64(0), steps, run) as (first, _):
            sums = [{cell: cgutils.alloca_once_value(builder, zero) for cell in cells} for _ in range(ways)]
            stop = call(builder, "llvm.smin.i64", I64, builder.add(first, run), steps)
            with cgutils.for_range_slice(builder, first, stop, I64(ways)) as (start, _):
                for way in range(ways):
                    step = builder.add(start, I64(way))
                    address = builder.gep(codes, [step])
                    if tokens == 1:
                        ahead = builder.gep(builder.bitcast(address, I8.as_pointer()), [I64(_PREFETCH_BYTES)])
                        call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))
                    vector = builder.load(address, align=4)
                    for (token, field), slot in sums[way].items():
                        four = builder.load(
                            builder.gep(x, [builder.add(step, builder.mul(x_row, I64(token)))])
                        )
                        operands = (_field(builder, vector, field), broadcast(builder, four))
                        builder.store(add_dots(builder, builder.load(slot), *operands), slot)
            for cell, slot in (item for group in sums for item in group.items()):
                part = _field_sums(builder, builder.load(slot), cell[1])
                builder.store(builder.add(builder.load(totals[cell]), part), totals[cell])
        for index, cell in enumerate(cells):
            target = builder.gep(builder.bitcast(out, FLOATS.as_pointer()), [I64(index)])
            builder.store(builder.sitofp(builder.load(totals[cell]), FLOATS), target, align=4)

    return intrinsic(
        lambda _typing, codes, x, x_row, steps, out: (types.none(codes, x, x_row, steps, out), emit)
    )


_wide_tile, _token_tile = _tile(_TILE_TOKENS, 1), _tile(1, 2)
_SUMS = _TILE_TOKENS * FIELDS * LANES


def scratch_size(rows: int, inputs: int) -> int:
    """Floats that one thread needs."""
    return _SUMS + rows * (ROW_HEADER + padded(inputs, 64) // 4)


@helper
def _quantise_row(x: Pointer, header: Pointer, inputs: int) -> None:
    gain, target, sums = int8_gain(x, inputs), as_bytes(header + ROW_HEADER), splat(0)
    for at in range(0, round_up(inputs, COLUMN_STEP), LANES):
        rounded = rint(load(x + at, inputs - at) * gain)
        store(target + at, rounded, LANES)
        sums += rounded
    header[0], header[1] = 1 / gain, total(sums)


@inline
def _finish(sums: Pointer, header: Pointer, scales: Pointer, out: Pointer, count: int, digits: bool) -> None:
    if digits:
        value = splat(-128 * header[1])
        for field in range(FIELDS):
            value += load(sums + field * LANES, LANES) * (1 << 2 * field)
        store(out, value * header[0] * load(scales, count), count)
    else:
        for at in range(0, FIELDS * LANES, LANES):
            store(
                out + at,
                (load(sums + at, LANES) - header[1]) * header[0] * load(scales + at, count - at),
                count - at,
            )


@Kernel
def integer_linear(
    team: Team,
    x: Pointer,
    codes: Pointer,
    scales: Pointer,
    out: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    rows: int,
    inputs: int,
    outputs: int,
    digits: bool,
) -> None:
    """out = int8(x) Wᵀ, with a scale for each row of W. `digits` marks an int8 matrix."""
    sums = scratch + team[0] * scratch_stride
    quantised, pitch = sums + _SUMS, ROW_HEADER + round_up(inputs, 64) // 4
    steps, height = round_up(inputs, COLUMN_STEP) // 4, LANES if digits else FIELDS * LANES
    # Many tokens are divided among the threads. With few, each thread takes all, and some of the panels.
    by_token = rows >= 4 * _TILE_TOKENS * team[1]
    mine = share(team if by_token else (0, 1), rows)
    count = mine.stop - mine.start
    for row in range(count):
        _quantise_row(x + (mine.start + row) * inputs, quantised + row * pitch, inputs)
    for panel in share((0, 1) if by_token else team, (outputs + height - 1) // height):
        weights, first, row = codes + panel * steps * LANES, panel * height, 0
        while row < count:
            header, tokens = quantised + row * pitch, _TILE_TOKENS if row + _TILE_TOKENS <= count else 1
            if tokens > 1:
                _wide_tile(weights, header + ROW_HEADER, pitch, steps, sums)
            else:
                _token_tile(weights, header + ROW_HEADER, pitch, steps, sums)
            for token in range(tokens):
                target = out + ((mine.start + row + token) * outputs + first)
                _finish(
                    sums + token * FIELDS * LANES,
                    header + token * pitch,
                    scales + first,
                    target,
                    outputs - first,
                    digits,
                )
            row += tokens
