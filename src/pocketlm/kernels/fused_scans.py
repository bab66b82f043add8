"""The CPU recurrences as autograd functions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .cpu import memory, state_space
from .cpu.kernel import padded
from .cpu.matmul import PANEL
from .fused import launch, sums_per_thread, thread_scratch
from .layout import Layout
from .systems import System, kernel_sizes, scan_operands, zero_padded


class StateSpaceScan(Function):
    @staticmethod
    def forward(
        ctx: Any, u: Tensor, state: Tensor, layout: Layout, *parts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        system, (batch, time, _) = System(*parts), u.shape
        width, size, *_ = sizes = kernel_sizes(system)
        parent, last = layout.parent.contiguous(), layout.last.contiguous()
        initial = zero_padded(torch, state, batch, size)
        states, y = initial.new_empty(batch, time, size), torch.empty_like(u)
        scratch = thread_scratch(state_space.scratch_size(width, size))
        launch(
            state_space.scan,
            u,
            *scan_operands(torch, system),
            parent,
            initial,
            states,
            y,
            *scratch,
            batch,
            time,
            *sizes,
        )
        ctx.save_for_backward(u, parent, last, initial, states, *parts)
        final = torch.where(last[:, None] < 0, initial, states[torch.arange(batch), last])
        return y, final[:, : state.shape[1]]

    @staticmethod
    def backward(ctx: Any, d_y: Tensor, d_final: Tensor) -> Any:
        u, parent, last, initial, states, *parts = ctx.saved_tensors
        system, (batch, time, _), used = System(*parts), u.shape, d_final.shape[1]
        width, size, _, rank = sizes = kernel_sizes(system)
        wide, rows = padded(width, PANEL), size if system.factors is None else 2 + rank
        operands = (
            zero_padded(torch, system.write, size, wide),
            zero_padded(torch, system.read, width, size),
            system.skip.contiguous(),
            zero_padded(torch, system.dense, size, size),
            zero_padded(torch, system.factors, rows, size),
        )
        d_u, d_initial, pieces = (
            torch.empty_like(u),
            torch.empty_like(initial),
            [width * size, width * size, wide, rows * size],
        )
        sums = sums_per_thread(sum(pieces))
        saved = (parent, last, initial, states, zero_padded(torch, d_final, batch, size))
        results = (d_initial, d_u, sums, sum(pieces), *thread_scratch(state_space.scratch_size(width, size)))
        launch(
            state_space.scan_backward, u, d_y.contiguous(), *operands, *saved, *results, batch, time, *sizes
        )
        d_into, d_read, d_skip, d_transition = sums.sum(0).split(pieces)
        d_into, d_read, d_transition = (
            part.view(-1, size)[:, :used] for part in (d_into, d_read, d_transition)
        )
        d_transitions = (d_transition[:used], None) if system.factors is None else (None, d_transition)
        return d_u, d_initial[:, :used], None, d_into.T, d_read, d_skip[:width], *d_transitions


class MemoryScan(Function):
    @staticmethod
    def forward(
        ctx: Any, qk: Tensor, v: Tensor, gates: Tensor, state: Tensor, erases: bool
    ) -> tuple[Tensor, Tensor]:
        batch, heads, size, depth = state.shape
        ctx.sizes = (batch, v.shape[1], heads, size, depth, erases or None)
        y, final = torch.empty_like(v), state.clone()
        launch(
            memory.memory_scan,
            qk,
            v,
            gates,
            final,
            y,
            *thread_scratch(memory.scratch_size(size, depth)),
            *ctx.sizes,
        )
        ctx.save_for_backward(qk, v, gates, state)
        return y, final

    @staticmethod
    def backward(ctx: Any, d_y: Tensor, d_final: Tensor) -> Any:
        saved, (_, time, _, size, depth, _) = ctx.saved_tensors, ctx.sizes
        gradients = [torch.empty_like(tensor) for tensor in saved[:3]]
        d_state, scratch = (
            d_final.clone(memory_format=torch.contiguous_format),
            thread_scratch(memory.scratch_size(size, depth, time)),
        )
        launch(
            memory.memory_scan_backward, *saved, d_y.contiguous(), d_state, *gradients, *scratch, *ctx.sizes
        )
        return *gradients, d_state, None
