"""The H4 kernels as one autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .cpu import h4, sphere
from .cpu.target import LANES
from .fused import launch, thread_scratch


class AttendOnSphere(Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, end: Tensor, nudge: Tensor, bonus: Tensor, temperature: Tensor, roots: Tensor
    ) -> Tensor:
        (batch, time, row), heads = qkv.shape, len(nudge)
        size, pitch = row // heads - 8, h4.pitch_for(time)
        ctx.placing, ctx.sizes = (batch, time, heads, 8 * heads, pitch), (batch, time, heads, size, pitch)
        ctx.scratch_size, qk = h4.scratch_size(time, size), qkv[..., : 8 * heads].float().contiguous()
        points, out = qk.new_zeros(batch, heads, sphere.ROWS, pitch), qkv.new_empty(batch, time, heads * size)
        launch(sphere.place, qk, nudge, bonus, roots, None, points, *ctx.placing)
        inputs = (qkv, points, temperature, end.int(), qk.new_empty(batch, heads, time, 2))
        launch(h4.attend, *inputs, out, *thread_scratch(ctx.scratch_size), *ctx.sizes)
        ctx.save_for_backward(*inputs, nudge, bonus, roots)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        *inputs, nudge, bonus, roots = ctx.saved_tensors
        (qkv, points, *_), (batch, _, heads, *_) = inputs, ctx.sizes
        d_qkv = torch.empty_like(qkv)
        d_points = torch.zeros_like(points)
        d_temperature = points.new_zeros(batch, heads)
        scratch = thread_scratch(ctx.scratch_size)
        launch(
            h4.attend_backward,
            *inputs,
            d_out.contiguous(),
            d_qkv,
            d_points,
            d_temperature,
            *scratch,
            *ctx.sizes,
        )
        qk = points.new_empty(*qkv.shape[:2], 8 * heads).copy_(qkv[..., : 8 * heads])
        d_weights = points.new_zeros(batch, heads, 32, LANES)
        launch(sphere.place_backward, qk, nudge, bonus, roots, d_points, d_weights, *scratch, *ctx.placing)
        d_qkv[..., : 8 * heads] = qk
        d_nudge, d_bonus = d_weights.sum((0, 3)).chunk(2, 1)
        return d_qkv, None, d_nudge.reshape(heads, 4, 4), d_bonus, d_temperature.sum(0), None
