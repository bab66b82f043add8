"""Mixers whose state is a matrix for each head: selective, delta and linear."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...config.memory import NORM_EPS, DeltaSettings, GatedMemorySettings, LinearSettings, SelectiveSettings
from ...kernels import ops, scans
from ...kernels.constants import constant
from ...kernels.layout import Layout
from ...kernels.portable import Heads, last_rows, widened
from ..linear import StackedLinear


class MemoryState(NamedTuple):
    memory: Tensor  # [batch, heads, state_size, head size]
    recent: Tensor  # [batch, taps - 1, channels]: the convolution's last inputs


def _unit_heads(x: Tensor, heads: int, gain: float, layout: Layout) -> Tensor:
    size = x.shape[2] // heads
    gains = torch.full((2, size), gain, dtype=widened(x[:0]).dtype, device=x.device)
    return ops.rotate(x, gains, Heads(heads, 0, size), layout, None, None, NORM_EPS)


class _GatedMemory(nn.Module):
    def __init__(self, width: int, config: GatedMemorySettings) -> None:
        super().__init__()
        self.heads, self.size, depth = config.shape
        self.rule, self.erases, inner, keys = (
            config.RULE,
            config.ERASES,
            self.heads * depth,
            self.heads * self.size,
        )
        self.qkv = StackedLinear(width, (keys, keys, inner))
        self.taps = nn.Parameter(
            torch.empty(config.taps, 2 * keys + inner).uniform_(-1, 1) / config.taps**0.5
        )
        self.gates = StackedLinear(width, self.heads * len(config.FIRST_LOGITS), bias=True)
        self.gates.bias.data = torch.stack(
            [torch.linspace(*ends, self.heads) for ends in config.FIRST_LOGITS], 1
        ).flatten()
        self.output_gate = StackedLinear(width, inner)
        self.out = StackedLinear(inner, width)

    def forward(
        self, x: Tensor, state: MemoryState | None = None, layout: Layout | None = None
    ) -> tuple[Tensor, MemoryState]:
        layout = layout or Layout.plain(x.shape[0], x.shape[1], x.device)
        memory, recent = state or (None, None)
        qkv, keys = self.qkv(x), 2 * self.heads * self.size
        qk, v = ops.short_conv(qkv, self.taps, layout, recent).split([keys, qkv.shape[2] - keys], 2)
        opened = widened(self.gates(x)).unflatten(2, (self.heads, -1, 1)).sigmoid()
        rule = constant(self.rule, opened)
        gates = rule[0] + (opened * rule[1:]).sum(3)
        qk, shifts = (
            _unit_heads(qk, 2 * self.heads, self.size**-0.5, layout),
            any(row[1] for row in self.rule),
        )
        y, memory = scans.memory(qk, v, gates, memory, layout, self.erases, shifts)
        y = ops.gate(_unit_heads(y, self.heads, 1.0, layout), self.output_gate(x), False)
        return self.out(y), MemoryState(memory, last_rows(qkv, recent, layout, len(self.taps) - 1))


class Selective(_GatedMemory):
    """Gamma's chain of delays, with a step that each token chooses: from holding still to shifting by one."""

    def __init__(self, width: int, **settings: Any) -> None:
        super().__init__(width, SelectiveSettings.parse(settings).resolved(width))


class Delta(_GatedMemory):
    """The gated delta rule: a token replaces what the memory holds under its key."""

    def __init__(self, width: int, **settings: Any) -> None:
        super().__init__(width, DeltaSettings.parse(settings).resolved(width))


class LinearAttention(nn.Module):
    """Attention with the feature map elu + 1. Its state is the sums of key times value, and of keys."""

    def __init__(self, width: int, **settings: Any) -> None:
        super().__init__()
        self.heads, size, depth = LinearSettings.parse(settings).resolved(width).shape
        self.qk = StackedLinear(width, (self.heads * size,) * 2)
        self.v = StackedLinear(width, self.heads * depth)
        self.out = StackedLinear(self.heads * depth, width)

    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor] | None = None, layout: Layout | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        layout = layout or Layout.plain(x.shape[0], x.shape[1], x.device)
        values, keys = state or (None, None)
        qk = self.qk(x)
        # exp(x), not elu(x) + 1, which rounds to zero far sooner.
        qk, v = torch.where(qk > 0, qk + 1, qk.clamp(max=0).exp()), self.v(x)
        ones = v.new_ones(*x.shape[:2], self.heads)
        gates = widened(ones[..., None]) * widened(constant(LinearSettings.RULE[0], v))
        summed, values = scans.memory(qk, v, gates, values, layout, False, False)
        weights, keys = scans.memory(qk, ones, gates, keys, layout, False, False)
        mixed = summed.unflatten(2, (self.heads, -1)) / (weights[..., None] + NORM_EPS)
        return self.out(mixed.flatten(2)), (values, keys)
