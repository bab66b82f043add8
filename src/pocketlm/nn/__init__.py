"""PyTorch modules: the mixers, BitLinear and the backbone."""

from ..kernels.layout import Layout
from .backbone import Backbone
from .linear import BitLinear
from .mixers.attention import Attention
from .mixers.conv import ShortConv

__all__ = ["Attention", "Backbone", "BitLinear", "Layout", "ShortConv"]
