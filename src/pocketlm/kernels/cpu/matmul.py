"""Float matrix products with any strides, in register tiles."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .kernel import Kernel, Team, helper, share
from .rows import dot
from .target import LANES
from .vector import FLOATS, I64, Pointer, broadcast, constant, emit_load, emit_store, multiply_add

PANEL = 2 * LANES  # columns that a tile covers
_TILE_ROWS = 8 if LANES == 16 else 4  # as many as leave the sums in registers
_ROW_BLOCK = 64  # rows that stay in cache while the panels stream past


def _unrolled_loop(builder: ir.IRBuilder, count: ir.Value, ways: int, body: Callable[..., None]) -> None:
    """Emit `body(index, way)` for each index. Separate sums for each way hide an addition's latency."""
    rounds = builder.udiv(count, I64(ways))
    with cgutils.for_range(builder, rounds) as loop:
        for way in range(ways):
            body(builder.add(builder.mul(loop.index, I64(ways)), I64(way)), way)
    if ways > 1:
        with cgutils.for_range(builder, count, start=builder.mul(rounds, I64(ways))) as loop:
            body(loop.index, 0)


def _tile(rows: int, ways: int, halves: tuple[int, ...] = (0, LANES)) -> Any:
    """The intrinsic for `rows` rows of one panel of C, or of its first half."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        a, (a_row, a_step), b, b_step, c, c_row, columns, depth, accumulate = (
            cgutils.unpack_tuple(builder, value) if index == 1 else value
            for index, value in enumerate(values)
        )
        b_type, c_type = signature.args[2].dtype, signature.args[4].dtype
        cells = [(row, half) for row in range(rows) for half in halves]
        zero = constant(FLOATS, 0)
        sums = [{cell: cgutils.alloca_once_value(builder, zero) for cell in cells} for _ in range(ways)]

        def add_step(step: ir.Value, way: int) -> None:
            a_at, b_at = (
                builder.gep(a, [builder.mul(step, a_step)]),
                builder.gep(b, [builder.mul(step, b_step)]),
            )
            right = {
                half: emit_load(context, builder, builder.gep(b_at, [I64(half)]), b_type, I64(LANES))
                for half in halves
            }
            for (row, half), slot in sums[way].items():
                left = broadcast(builder, builder.load(builder.gep(a_at, [builder.mul(I64(row), a_row)])))
                builder.store(multiply_add(builder, left, right[half], builder.load(slot)), slot)

        _unrolled_loop(builder, depth, ways, add_step)
        for row, half in cells:
            target = builder.gep(c, [builder.add(builder.mul(I64(row), c_row), I64(half))])
            count = builder.sub(columns, I64(half))
            slot = sums[0][row, half]
            for other in sums[1:]:
                builder.store(builder.fadd(builder.load(slot), builder.load(other[row, half])), slot)
            with builder.if_then(accumulate):
                before = emit_load(context, builder, target, c_type, count)
                builder.store(builder.fadd(builder.load(slot), before), slot)
            emit_store(context, builder, target, c_type, builder.load(slot), count)

    def typer(
        _typing: Any, a: Any, strides: Any, b: Any, b_step: Any, c: Any, c_row: Any, n: Any, k: Any, add: Any
    ) -> Any:
        size = types.int64
        return types.none(a, strides, b, size, c, size, size, size, types.boolean), emit

    return intrinsic(typer)


_wide_tile, _half_tile, _row_tile = _tile(_TILE_ROWS, 1), _tile(_TILE_ROWS, 1, (0,)), _tile(1, 4)


@helper
def multiply(
    a: Pointer,
    a_strides: tuple[int, int],
    b: Pointer,
    b_strides: tuple[int, int],
    c: Pointer,
    c_row: int,
    shape: tuple[int, int, int],
    accumulate: bool,
) -> None:
    """C = A B, or C += A B, for a shape of (rows, columns, depth).

    A's strides are (row, depth). B's are (panel, depth), and its last panel must be readable in full.
    """
    rows, columns, depth = shape
    whole = rows - rows % _TILE_ROWS
    for column in range(0, columns, PANEL):
        panel, left = b + column // PANEL * b_strides[0], columns - column
        for row in range(0, whole, _TILE_ROWS):
            source, target = a + row * a_strides[0], c + (row * c_row + column)
            if left > LANES:
                _wide_tile(source, a_strides, panel, b_strides[1], target, c_row, left, depth, accumulate)
            else:
                _half_tile(source, a_strides, panel, b_strides[1], target, c_row, left, depth, accumulate)
        for row in range(whole, rows):
            source, target = a + row * a_strides[0], c + (row * c_row + column)
            _row_tile(source, a_strides, panel, b_strides[1], target, c_row, left, depth, accumulate)


def pack_floats(weight: np.ndarray) -> np.ndarray:
    """[outputs, inputs] to [outputs / PANEL, inputs, PANEL]."""
    return (
        np.pad(weight, [(0, -len(weight) % PANEL), (0, 0)])
        .reshape(-1, PANEL, weight.shape[1])
        .transpose(0, 2, 1)
    )


@Kernel
def float_linear(
    team: Team, x: Pointer, panels: Pointer, out: Pointer, rows: int, inputs: int, outputs: int
) -> None:
    """out = x Wᵀ, with W as `pack_floats` lays it out."""
    mine = share(team, (outputs + PANEL - 1) // PANEL)
    first = mine.start * PANEL
    columns = min(mine.stop * PANEL, outputs) - first
    for row in range(0, rows, _ROW_BLOCK):
        shape = (min(_ROW_BLOCK, rows - row), columns, inputs)
        weights, target = panels + first * inputs, out + (row * outputs + first)
        multiply(
            x + row * inputs, (inputs, 1), weights, (inputs * PANEL, PANEL), target, outputs, shape, False
        )


@Kernel
def dot_rows(
    team: Team, x: Pointer, query: Pointer, dots: Pointer, squares: Pointer, rows: int, width: int
) -> None:
    """Each row's product with the query, and with itself."""
    for row in share(team, rows):
        dots[row], squares[row] = (
            dot(x + row * width, query, width),
            dot(x + row * width, x + row * width, width),
        )
