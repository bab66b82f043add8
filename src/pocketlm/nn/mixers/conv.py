"""The gated short convolution of LFM2."""

from typing import Any

import torch
from torch import Tensor, nn

from ...config.mixers import ConvSettings
from ...kernels import ops
from ...kernels.layout import Layout
from ...kernels.portable import last_rows
from ..linear import StackedLinear


class ShortConv(nn.Module):
    """out(C * conv(B * x)), where B, C and x are projections of the input.

    Its state is the last taps - 1 rows of B, C and x.
    """

    def __init__(self, width: int, **settings: Any) -> None:
        super().__init__()
        config = ConvSettings.parse(settings)
        channels = config.mixer_dim or width
        self.bcx = StackedLinear(width, (channels,) * 3, config.bias)
        self.taps = nn.Parameter(torch.empty(config.taps, channels).uniform_(-1, 1) / config.taps**0.5)
        self.out = StackedLinear(channels, width, config.bias)

    def forward(
        self, x: Tensor, state: Tensor | None = None, layout: Layout | None = None
    ) -> tuple[Tensor, Tensor]:
        layout = layout or Layout.plain(x.shape[0], x.shape[1], x.device)
        bcx = self.bcx(x)
        mixed = ops.gated_conv(bcx, self.taps, layout, state)
        return self.out(mixed), last_rows(bcx, state, layout, len(self.taps) - 1)
