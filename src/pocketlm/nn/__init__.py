"""PyTorch modules: the mixers, BitLinear and the backbone."""

from ..kernels.layout import Layout
from .backbone import Backbone
from .linear import BitLinear
from .mixers.attention import Attention
from .mixers.conv import ShortConv
from .mixers.h4 import H4
from .mixers.memory import Delta, LinearAttention, Selective
from .mixers.state_space import Dplr, DplrCore, Gamma, GammaCore

__all__ = [
    "H4",
    "Attention",
    "Backbone",
    "BitLinear",
    "Delta",
    "Dplr",
    "DplrCore",
    "Gamma",
    "GammaCore",
    "Layout",
    "LinearAttention",
    "Selective",
    "ShortConv",
]
