"""BitLinear's two roundings. Their gradients pass straight through."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from .launch import block, launch

_ELEMENTS = 2048


@triton.jit
def _rint(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 leaves no bits for a fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _round_row(x: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + places, columns < width, 0.0).to(tl.float32)
    gain = 127.0 / tl.maximum(tl.max(tl.abs(row), 0), 1e-8)
    tl.store(out + places, _rint(row * gain) / gain, columns < width)


@triton.jit
def _round_matrix(
    weight: tl.tensor, magnitude: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(magnitude) / count + 1e-8
    steps = tl.load(weight + places, places < count, 0.0) / scale
    tl.store(out + places, _rint(tl.minimum(tl.maximum(steps, -1.0), 1.0)) * scale, places < count)


class RoundActivations(Function):
    @staticmethod
    def forward(_ctx: Any, x: Tensor) -> Tensor:
        x, width = x.contiguous(), x.shape[-1]
        out = torch.empty_like(x)
        launch(_round_row, (x.numel() // width,), x, out, width, BLOCK=block(width))
        return out

    @staticmethod
    def backward(_ctx: Any, d_out: Tensor) -> Any:
        return d_out


class RoundWeights(Function):
    @staticmethod
    def forward(_ctx: Any, weight: Tensor, parts: tuple[int, ...]) -> Tensor:
        weight = weight.contiguous()
        out = torch.empty_like(weight)
        for source, target in zip(weight.split(list(parts)), out.split(list(parts)), strict=True):
            magnitude, count = torch.linalg.vector_norm(source, 1), source.numel()
            launch(
                _round_matrix, (-(-count // _ELEMENTS),), source, magnitude, target, count, BLOCK=_ELEMENTS
            )
        return out

    @staticmethod
    def backward(_ctx: Any, d_out: Tensor) -> Any:
        return d_out, None


round_activations, round_weights = RoundActivations.apply, RoundWeights.apply
