"""One layer: norm, mixer, norm, feed-forward."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..config.mixers import imported, mixer_entry
from ..config.model import ModelConfig
from ..kernels import ops, portable
from ..kernels.layout import Layout
from .linear import StackedLinear, make_ternary


class AddNorm(nn.Module):
    """Adds the previous branch to the residual stream and normalises the sum, which one kernel can do."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.eps, self.dropout, self.centred = config.norm_eps, config.dropout, config.norm == "layer"
        self.weight = nn.Parameter(torch.ones(config.width))
        self.bias = nn.Parameter(torch.zeros(config.width)) if self.centred else None

    def forward(self, stream: Tensor | None, update: Tensor) -> tuple[Tensor, Tensor]:
        dropout = self.dropout if self.training else 0.0
        if not self.centred:
            return ops.add_rms_norm(stream, update, self.weight, self.eps, dropout)
        stream = portable.add_dropped(stream, update, dropout)
        return stream, functional.layer_norm(stream, self.weight.shape, self.weight, self.bias, self.eps)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = {"swiglu": ops.swiglu, "gelu": functional.gelu, "relu": functional.relu}[
            config.feed_forward
        ]
        self.up = StackedLinear(config.width, config.up_parts, config.bias)
        self.down = StackedLinear(config.hidden_width, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))  # type: ignore[operator]


class Block(nn.Module):
    """Takes and returns the stream with its latest branch still to be added."""

    def __init__(self, config: ModelConfig, mixer: str) -> None:
        super().__init__()
        self.mixer_norm = AddNorm(config)
        self.mixer = imported(mixer_entry(mixer).module)(config.width, **dict(config.settings_of(mixer)))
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
        update, state = self.mixer(normed, state, layout)
        if self.feed_forward is not None:
            summed, normed = self.feed_forward_norm(summed, update)
            update = self.feed_forward(normed)
        return summed, update, state
