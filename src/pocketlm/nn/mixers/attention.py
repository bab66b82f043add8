"""Causal softmax attention with rotary positions, QK-norm and grouped queries."""

from typing import Any

import torch
from torch import Tensor, nn

from ...config.mixers import AttentionSettings
from ...kernels import ops, trie_attention
from ...kernels.layout import Layout
from ...kernels.portable import Heads, KeyValues, remembered
from ..linear import StackedLinear


class Attention(nn.Module):
    """Its state is the keys and values so far."""

    def __init__(self, width: int, **settings: Any) -> None:
        super().__init__()
        config = AttentionSettings.parse(settings).resolved(width)
        self.heads = Heads(*config.shape)
        self.base, self.eps = config.rotary_base if config.rotary else None, config.qk_norm_eps
        queries, keys = self.heads.queries * self.heads.size, self.heads.keys * self.heads.size
        self.qkv = StackedLinear(width, (queries, keys, keys), config.bias)
        self.gains = nn.Parameter(torch.ones(2, self.heads.size)) if config.qk_norm else None
        self.out = StackedLinear(queries, width, config.bias)

    def forward(
        self, x: Tensor, state: KeyValues | None = None, layout: Layout | None = None
    ) -> tuple[Tensor, KeyValues]:
        layout = layout or Layout.plain(x.shape[0], x.shape[1], x.device)
        seen = None if state is None else state.visible.sum(1)

        def projected(rows: Tensor) -> Tensor:
            return ops.rotate(self.qkv(rows), self.gains, self.heads, layout, seen, self.base, self.eps)

        qkv, cut = projected(x), None
        if layout.ancestor_gradient != "exact":
            cut = projected(x.detach()) if layout.ancestor_gradient == "truncated" else qkv.detach()
        if cut is None and layout.slot is None:
            mixed = ops.attend(qkv, self.heads, layout, state)
        else:
            mixed = trie_attention.attend(qkv, cut, self.heads, layout, state)
        _, keys, values = self.heads.split(qkv)
        return self.out(mixed), remembered(keys, values, layout, state)
