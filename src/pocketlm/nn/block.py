"""One layer: norm, mixer, norm, feed-forward."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..config.mixers import imported, mixer_entry
from ..config.model import ModelConfig
from ..kernels import ops
from ..kernels.branches import unmerged
from ..kernels.layout import Layout
from .linear import StackedLinear, make_ternary


class AddNorm(nn.Module):
    """Adds the previous branch to the residual stream and normalises the sum, which one kernel can do."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.eps, self.dropout = config.norm_eps, config.dropout
        self.weight = nn.Parameter(torch.ones(config.width))
        self.bias = nn.Parameter(torch.zeros(config.width)) if config.norm == "layer" else None

    def forward(self, stream: Tensor | None, update: Tensor) -> tuple[Tensor, Tensor]:
        dropout = self.dropout if self.training else 0.0
        return ops.add_norm(stream, update, self.weight, self.bias, self.eps, dropout)


def _gelu(x: Tensor) -> Tensor:
    return ops.gate(x, None, gelu=True)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = {"swiglu": ops.swiglu, "gelu": _gelu, "relu": functional.relu}[config.feed_forward]
        self.up = StackedLinear(config.width, config.up_parts, config.bias)
        self.down = StackedLinear(config.hidden_width, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class Block(nn.Module):
    """Takes and returns the stream with its latest branch still to be added."""

    def __init__(self, config: ModelConfig, mixer: str) -> None:
        super().__init__()
        self.mixer_norm = AddNorm(config)
        self.mixer = imported(mixer_entry(mixer).module)(config.width, **dict(config.settings_of(mixer)))
        self._branches = mixer_entry(mixer).branches
        self.feed_forward = None
        if config.feed_forward != "none":
            self.feed_forward_norm = AddNorm(config)
            self.feed_forward = FeedForward(config)
        # A branch that starts at zero learns faster, most of all in a ternary model.
        for last in (getattr(self.mixer, "out", None), getattr(self.feed_forward, "down", None)):
            if isinstance(last, nn.Linear):
                nn.init.zeros_(last.weight)
        if config.ternary:
            make_ternary(self)

    def forward(
        self, stream: Tensor | None, update: Tensor, state: Any, layout: Layout
    ) -> tuple[Tensor, Tensor, Any]:
        summed, normed = self.mixer_norm(stream, update)
        if layout.branches and not self._branches:
            update, state = unmerged(self.mixer, normed, layout)
        else:
            update, state = self.mixer(normed, state, layout)
        if update.shape != normed.shape:
            raise ValueError(f"a mixer returned shape {list(update.shape)} for {list(normed.shape)}")
        if self.feed_forward is not None:
            summed, normed = self.feed_forward_norm(summed, update)
            update = self.feed_forward(normed)
        return summed, update, state
