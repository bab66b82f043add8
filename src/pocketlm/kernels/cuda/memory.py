"""The matrix recurrence of `selective`, `delta` and `linear`; `cpu/memory.py` defines it.

A program keeps some columns of one head's memory in registers. The forward pass saves it every _STRETCH
tokens, and the backward pass replays one stretch at a time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from .launch import block, launch

_STRETCH, _COLUMNS = 32, 16


@triton.jit
def _moved(memory: tl.tensor, rows: tl.tensor, BY: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Row r of the result is row r - BY, or zero."""
    source = rows[:, None] - BY + tl.zeros(memory.shape, tl.int32)
    inside = (source >= 0) & (source < SIZE) & (rows[:, None] < SIZE)
    return tl.where(inside, tl.gather(memory, tl.where(inside, source, 0), 0), 0.0)


@triton.jit
def _token(
    inputs: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    qk, v, gates = inputs
    query = qk + (2 * token * HEADS + head) * SIZE + rows
    gate = gates + 3 * (token * HEADS + head)
    return (
        tl.load(query, rows < SIZE, 0.0).to(tl.float32),
        tl.load(query + HEADS * SIZE, rows < SIZE, 0.0).to(tl.float32),
        tl.load(v + (token * HEADS + head) * DEPTH + columns, columns < DEPTH, 0.0).to(tl.float32),
        tl.load(gate),
        tl.load(gate + 1),
        tl.load(gate + 2),
    )


@triton.jit
def _stepped(
    memory: tl.tensor, token: tl.tuple, rows: tl.tensor, SIZE: tl.constexpr, ERASES: tl.constexpr
) -> tl.tuple:
    """The next memory, and the value that was written to it before its gate."""
    _, key, value, keep, shift, write = token
    if ERASES:
        value -= keep * tl.sum(key[:, None] * memory, 0)
    return keep * memory + shift * _moved(memory, rows, 1, SIZE) + key[:, None] * (write * value)[
        None, :
    ], value


@triton.jit
def _tile(SIZE: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's row of the batch times heads plus head, its rows and columns, and their cells."""
    rows, columns = tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (rows[:, None] < SIZE) & (columns[None, :] < DEPTH)
    return tl.program_id(0).to(tl.int64), rows, columns, rows[:, None] * DEPTH + columns[None, :], inside


@triton.jit(do_not_specialize=["time"])
def _forward(
    qk: tl.tensor,
    v: tl.tensor,
    gates: tl.tensor,
    state: tl.tensor,
    saved: tl.tensor,
    y: tl.tensor,
    time: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRETCH: tl.constexpr,
    ERASES: tl.constexpr,
) -> None:
    task, rows, columns, cells, inside = _tile(SIZE, DEPTH, ROWS, COLUMNS)
    start, head, area, stretches = (
        task // HEADS * time,
        task % HEADS,
        SIZE * DEPTH,
        tl.cdiv(time, STRETCH),
    )
    memory = tl.load(state + task * area + cells, inside, 0.0)
    for stretch in range(stretches):
        tl.store(saved + (task * stretches + stretch) * area + cells, memory, inside)
        for step in range(stretch * STRETCH, tl.minimum(time, (stretch + 1) * STRETCH)):
            token = _token((qk, v, gates), start + step, head, rows, columns, HEADS, SIZE, DEPTH)
            memory = _stepped(memory, token, rows, SIZE, ERASES)[0]
            read = tl.sum(token[0][:, None] * memory, 0)
            tl.store(y + ((start + step) * HEADS + head) * DEPTH + columns, read, columns < DEPTH)
    tl.store(state + task * area + cells, memory, inside)


@triton.jit(do_not_specialize=["time"])
def _backward(
    qk: tl.tensor,
    v: tl.tensor,
    gates: tl.tensor,
    saved: tl.tensor,
    d_y: tl.tensor,
    d_state: tl.tensor,
    d_qk: tl.tensor,
    d_v: tl.tensor,
    d_gates: tl.tensor,
    replayed: tl.tensor,
    time: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRETCH: tl.constexpr,
    ERASES: tl.constexpr,
) -> None:
    """`d_qk` and `d_gates` have a copy for each block of columns, to be summed."""
    task, rows, columns, cells, inside = _tile(SIZE, DEPTH, ROWS, COLUMNS)
    start, head, area, stretches = (
        task // HEADS * time,
        task % HEADS,
        SIZE * DEPTH,
        tl.cdiv(time, STRETCH),
    )
    copy = tl.program_id(1).to(tl.int64) * (tl.num_programs(0) // HEADS) * time
    d_memory, own = (
        tl.load(d_state + task * area + cells, inside, 0.0),
        replayed + task * STRETCH * area + cells,
    )
    for later in range(stretches):
        first = (stretches - 1 - later) * STRETCH
        count = tl.minimum(STRETCH, time - first)
        memory = tl.load(saved + (task * stretches + first // STRETCH) * area + cells, inside, 0.0)
        for step in range(count):
            tl.store(own + step * area, memory, inside)
            token = _token((qk, v, gates), start + first + step, head, rows, columns, HEADS, SIZE, DEPTH)
            memory = _stepped(memory, token, rows, SIZE, ERASES)[0]
        tl.debug_barrier()  # a cell may be read by another thread than wrote it
        for back in range(count):
            at = start + first + count - 1 - back
            memory = tl.load(own + (count - 1 - back) * area, inside, 0.0)
            token = _token((qk, v, gates), at, head, rows, columns, HEADS, SIZE, DEPTH)
            query, key, _, keep, shift, write = token
            after, value = _stepped(memory, token, rows, SIZE, ERASES)
            values = (at * HEADS + head) * DEPTH + columns
            d_read = tl.load(d_y + values, columns < DEPTH, 0.0).to(tl.float32)
            d_memory += query[:, None] * d_read[None, :]
            d_written = tl.sum(key[:, None] * d_memory, 0)
            d_value, d_key = write * d_written, write * tl.sum(d_memory * value[None, :], 1)
            d_shifted, d_kept = _moved(d_memory, rows, -1, SIZE), d_memory
            if ERASES:
                d_kept -= key[:, None] * d_value[None, :]
                d_key -= keep * tl.sum(memory * d_value[None, :], 1)
            queries, gate = (
                d_qk + (2 * (copy + at) * HEADS + head) * SIZE + rows,
                d_gates + 3 * ((copy + at) * HEADS + head),
            )
            tl.store(queries, tl.sum(after * d_read[None, :], 1), rows < SIZE)
            tl.store(queries + HEADS * SIZE, d_key, rows < SIZE)
            tl.store(d_v + values, d_value, columns < DEPTH)
            tl.store(gate, tl.sum(d_kept * memory))
            tl.store(gate + 1, tl.sum(d_shifted * memory))
            tl.store(gate + 2, tl.sum(d_written * value))
            d_memory = keep * d_kept + shift * d_shifted
        tl.debug_barrier()
    tl.store(d_state + task * area + cells, d_memory, inside)


class MemoryScan(Function):
    @staticmethod
    def forward(ctx: Any, qk: Tensor, v: Tensor, gates: Tensor, state: Tensor, erases: bool) -> Any:
        (batch, heads, size, depth), time = state.shape, v.shape[1]
        inputs = [tensor.contiguous() for tensor in (qk, v, gates)]
        ctx.grid = (batch * heads, -(-depth // _COLUMNS))
        ctx.constants = {
            "HEADS": heads,
            "SIZE": size,
            "DEPTH": depth,
            "ROWS": block(size),
            "COLUMNS": _COLUMNS,
        }
        ctx.constants |= {"STRETCH": _STRETCH, "ERASES": erases, "num_warps": 1 if size <= 32 else 4}
        y, final = torch.empty_like(inputs[1]), state.clone(memory_format=torch.contiguous_format)
        saved = state.new_empty(batch * heads, -(-time // _STRETCH), size, depth)
        launch(_forward, ctx.grid, *inputs, final, saved, y, time, **ctx.constants)
        ctx.save_for_backward(*inputs, saved)
        return y, final

    @staticmethod
    def backward(ctx: Any, d_y: Tensor, d_final: Tensor) -> Any:
        qk, v, gates, saved = ctx.saved_tensors
        d_qk, d_gates = (gates.new_empty(ctx.grid[1], *tensor.shape) for tensor in (qk, gates))
        d_v, d_state = torch.empty_like(v), d_final.clone(memory_format=torch.contiguous_format)
        results = (d_state, d_qk, d_v, d_gates, saved.new_empty(len(saved), _STRETCH, *saved.shape[2:]))
        launch(
            _backward, ctx.grid, qk, v, gates, saved, d_y.contiguous(), *results, v.shape[1], **ctx.constants
        )
        return d_qk.sum(0).to(qk.dtype), d_v, d_gates.sum(0), d_state, None


memory = MemoryScan.apply
