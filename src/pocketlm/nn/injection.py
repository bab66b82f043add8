"""Cap recurrence: how a vector from the window before enters the model."""

import dataclasses

import torch
from torch import Tensor, nn

from ..config.model import ModelConfig
from ..kernels.layout import Layout


class Injection(nn.Module):
    fill: Tensor  # how far the caps' running means had risen from zero; evaluation scales its states to match

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.kind, self.scale = config.injection, config.injection_scale
        rows = {"learned": config.width, "slot": 2 * config.width}.get(self.kind)
        self.weight = nn.Parameter(torch.zeros(rows, config.width)) if rows else None
        self.register_buffer("fill", torch.ones(1))

    def forward(self, embedded: Tensor, carried: Tensor | None, layout: Layout) -> tuple[Tensor, Layout]:
        """`carried` has a vector for each token, or one for each row. Without edges, a row is one edge."""
        carried = torch.zeros_like(embedded) if carried is None else carried.expand_as(embedded)
        mapped = self.scale * carried if self.weight is None else carried @ self.weight.T
        if self.kind == "slot":
            return embedded, dataclasses.replace(layout, slot=mapped)
        first = layout.depth == 0
        if layout.edge is not None:
            first |= layout.edge != layout.edge.gather(1, layout.parent.clamp(min=0))
        return embedded + first[..., None] * mapped, layout
