"""Attention whose queries and keys are points on the 3-sphere, with a bonus for each key's chamber."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...config.h4 import MAX_LOG_TEMPERATURE, H4Settings
from ...kernels import ops
from ...kernels.geometry import CHAMBERS, ROOTS
from ...kernels.layout import Layout
from ...kernels.portable import KeyValues, remembered
from ...kernels.portable_h4 import Geometry, split_heads
from ..linear import StackedLinear


class H4(nn.Module):
    """Its state is the keys, as projected, and the values so far. In PyTorch it always attends densely."""

    roots: Tensor
    bonus: Tensor

    def __init__(self, width: int, **settings: Any) -> None:
        super().__init__()
        config = H4Settings.parse(settings).resolved(width)
        self.heads, _ = config.shape
        self.qkv = StackedLinear(width, config.parts)
        self.nudge = nn.Parameter(torch.eye(4) + 0.01 * torch.randn(self.heads, 4, 4))
        self.log_temperature = nn.Parameter(torch.full([self.heads], math.log(config.temperature)))
        self.out = StackedLinear(config.parts[2], width)
        self.bonus = nn.Parameter(torch.zeros(self.heads, CHAMBERS), config.chamber_bonus)
        # Drawn either way, so that one seed gives both kinds the same weights.
        random = functional.normalize(torch.randn(4, 4), dim=1)
        self.register_buffer("roots", random if config.roots == "random" else torch.tensor(ROOTS).to(random))

    def forward(
        self, x: Tensor, state: KeyValues | None = None, layout: Layout | None = None
    ) -> tuple[Tensor, KeyValues]:
        layout, qkv = layout or Layout.plain(x.shape[0], x.shape[1], x.device), self.qkv(x)
        temperature = self.log_temperature.clamp(max=MAX_LOG_TEMPERATURE).exp()
        mixed = ops.attend_on_sphere(
            qkv, Geometry(self.nudge, self.bonus, temperature, self.roots), layout, state
        )
        _, keys, values = split_heads(qkv, self.heads)
        return self.out(mixed), remembered(keys, values, layout, state)
