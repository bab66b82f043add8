"""Flash attention for H4. A score is five float32 products, so only the values go through tensor cores.

Queries and keys are [batch, heads, 5, time], values [batch, heads, time, size]. Key j is visible to query t
if j <= t < end[j].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from .launch import block, launch

_TOKENS = 64


@triton.jit
def _scores(
    queries: tl.tensor, keys: tl.tensor, end: tl.tensor, rows: tl.tensor, columns: tl.tensor, time: tl.tensor
) -> tl.tensor:
    scores = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for axis in tl.static_range(5):
        query = tl.load(queries + axis * time + rows, rows < time, 0.0)
        scores += query[:, None] * tl.load(keys + axis * time + columns, columns < time, 0.0)[None, :]
    ends = tl.load(end + columns, columns < time, 0)
    return tl.where((columns[None, :] <= rows[:, None]) & (rows[:, None] < ends[None, :]), scores, -1e30)


@triton.jit
def _cells(tokens: tl.tensor, time: tl.tensor, SIZE: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    channels = tl.arange(0, WIDE)[None, :]
    places = (tl.program_id(0).to(tl.int64) * time + tokens[:, None]) * SIZE + channels
    return places, (tokens[:, None] < time) & (channels < SIZE)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit(do_not_specialize=["time", "heads"])
def _forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    end: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    time: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    task, own = tl.program_id(0).to(tl.int64), tl.num_programs(1) - 1 - tl.program_id(1)  # the longest first
    queries, keys, end = queries + task * 5 * time, keys + task * 5 * time, end + task // heads * time
    rows = own * TOKENS + tl.arange(0, TOKENS)
    peak, mass = tl.full((TOKENS,), -1e29, tl.float32), tl.zeros((TOKENS,), tl.float32)
    mixed = tl.zeros((TOKENS, WIDE), tl.float32)
    for other in range(own + 1):
        columns = other * TOKENS + tl.arange(0, TOKENS)
        scores = _scores(queries, keys, end, rows, columns, time)
        places, inside = _cells(columns, time, SIZE, WIDE)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mixed = mixed * fade[:, None] + _product(weights, tl.load(values + places, inside, 0.0))
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
    mass = tl.maximum(mass, 1e-30)
    places, inside = _cells(rows, time, SIZE, WIDE)
    tl.store(out + places, mixed / mass[:, None], inside)
    tl.store(log_masses + task * time + rows, peak + tl.log(mass), rows < time)


@triton.jit(do_not_specialize=["time", "heads"])
def _backward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    end: tl.tensor,
    log_masses: tl.tensor,
    d_out: tl.tensor,
    means: tl.tensor,
    d_points: tl.tensor,
    d_values: tl.tensor,
    time: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> None:
    """The gradient of one block of queries, or of keys and values, so that no sum needs an atomic."""
    task, own = tl.program_id(0).to(tl.int64), tl.program_id(1)
    queries, keys, end = queries + task * 5 * time, keys + task * 5 * time, end + task // heads * time
    mine, axes = own * TOKENS + tl.arange(0, TOKENS), tl.arange(0, 16)[None, :]
    d_point, d_value = tl.zeros((TOKENS, 16), tl.float32), tl.zeros((TOKENS, WIDE), tl.float32)
    for other in range(own if OF_KEYS else 0, tl.num_programs(1) if OF_KEYS else own + 1):
        theirs = other * TOKENS + tl.arange(0, TOKENS)
        rows, columns = theirs if OF_KEYS else mine, mine if OF_KEYS else theirs
        log_mass = tl.load(log_masses + task * time + rows, rows < time, 0.0)
        weights = tl.exp(_scores(queries, keys, end, rows, columns, time) - log_mass[:, None])
        places, inside = _cells(rows, time, SIZE, WIDE)
        d_mixed = tl.load(d_out + places, inside, 0.0)
        places, inside = _cells(columns, time, SIZE, WIDE)
        d_weights = _product(d_mixed, tl.trans(tl.load(values + places, inside, 0.0)))
        d_scores = weights * (d_weights - tl.load(means + task * time + rows, rows < time, 0.0)[:, None])
        points = (queries if OF_KEYS else keys) + axes * time + theirs[:, None]
        partners = tl.load(points, (axes < 5) & (theirs[:, None] < time), 0.0)
        d_point += tl.dot(tl.trans(d_scores) if OF_KEYS else d_scores, partners, input_precision="tf32x3")
        if OF_KEYS:
            d_value += _product(tl.trans(weights), d_mixed)
    tl.store(
        d_points + (task * 5 + axes) * time + mine[:, None], d_point, (axes < 5) & (mine[:, None] < time)
    )
    if OF_KEYS:
        places, inside = _cells(mine, time, SIZE, WIDE)
        tl.store(d_values + places, d_value, inside)


class Attend(Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, end: Tensor) -> Tensor:
        batch, heads, time, size = values.shape
        inputs = [tensor.contiguous() for tensor in (queries.mT, keys.mT, values, end.int())]
        ctx.grid, ctx.sizes = (batch * heads, -(-time // _TOKENS)), (time, heads)
        ctx.constants = {"SIZE": size, "WIDE": block(size), "TOKENS": _TOKENS}
        out, log_masses = torch.empty_like(inputs[2]), queries.new_empty(batch, heads, time)
        launch(_forward, ctx.grid, *inputs, out, log_masses, *ctx.sizes, **ctx.constants)
        ctx.save_for_backward(*inputs, log_masses, out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        *inputs, out = ctx.saved_tensors
        d_queries, d_keys, d_values = map(torch.empty_like, inputs[:3])
        inputs += [d_out.contiguous(), (d_out.float() * out).sum(-1).contiguous()]
        for d_points, of_keys in ((d_queries, False), (d_keys, True)):
            launch(
                _backward, ctx.grid, *inputs, d_points, d_values, *ctx.sizes, **ctx.constants, OF_KEYS=of_keys
            )
        return d_queries.mT, d_keys.mT, d_values, None


attend = Attend.apply
