"""The operations that layers call: the fused kernel where it applies, otherwise plain PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from . import fused, fused_h4, gpu, portable, portable_h4
from .cpu.path_attention import DEEPEST
from .layout import Layout
from .portable import Heads, KeyValues

_SHORT_ROW = 16  # up to here, following each token's path beats multiplying blocks
_allow_fused = ContextVar("allow_fused", default=True)


@contextmanager
def fused_kernels(allowed: bool) -> Iterator[None]:
    """Within `fused_kernels(False)` every operation takes the portable path."""
    token = _allow_fused.set(allowed)
    try:
        yield
    finally:
        _allow_fused.reset(token)


def fuses(x: Tensor, weight: Tensor | None = None) -> bool:
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype in (torch.float32, torch.bfloat16)
        and x.numel() > 0
        and (weight is None or (weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()))
        and _allow_fused.get()
    )


def on_gpu(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and _allow_fused.get() and gpu.applies(x)


def require(fits: bool, what: str) -> None:
    # The fused kernels check no bounds.
    if not fits:
        raise ValueError(f"{what} do not match")


def add_norm(
    stream: Tensor | None, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dropout: float
) -> tuple[Tensor, Tensor]:
    """stream + dropout(update), and that sum normalised: by LayerNorm if there is a bias, else RMSNorm."""
    require(update.shape[-1:] == weight.shape and (stream is None or stream.shape == update.shape), "shapes")
    require(bias is None or bias.shape == weight.shape, "shapes")
    if fuses(update, weight) and (bias is None or fuses(update, bias)) and (stream is None or fuses(stream)):
        stream = None if stream is None else stream.contiguous()
        return fused.AddNorm.apply(stream, update.contiguous(), weight, bias, float(eps), float(dropout))
    return portable.add_norm(stream, update, weight, bias, eps, dropout)


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(first half) * second half."""
    return fused.SwiGLU.apply(gate_up.contiguous()) if fuses(gate_up) else portable.swiglu(gate_up)


def gate(x: Tensor, logits: Tensor | None, gelu: bool) -> Tensor:
    """x, through GELU if asked, times sigmoid(logits) if there are any."""
    require(logits is None or logits.shape == x.shape, "shapes")
    if (gelu or logits is not None) and fuses(x) and (logits is None or fuses(logits)):
        return fused.Gate.apply(x.contiguous(), None if logits is None else logits.contiguous(), gelu)
    return portable.gate(x, logits, gelu)


def short_conv(x: Tensor, weight: Tensor, layout: Layout, history: Tensor | None) -> Tensor:
    """Each channel's causal convolution with weights [taps, width]. `history` holds taps - 1 earlier rows."""
    require(x.shape == (*layout.parent.shape, weight.shape[1]), "the input and its layout")
    if history is None and fuses(x, weight):
        return fused.ShortConv.apply(x.contiguous(), weight, layout.parent.contiguous(), False)
    return portable.short_conv(x, weight, layout, history)


def gated_conv(bcx: Tensor, weight: Tensor, layout: Layout, history: Tensor | None) -> Tensor:
    """C * conv(B * x), with weights [taps, width]. `history` holds the taps - 1 earlier rows."""
    require(bcx.shape == (*layout.parent.shape, 3 * weight.shape[1]), "the input and its layout")
    if history is None and fuses(bcx, weight):
        return fused.ShortConv.apply(bcx.contiguous(), weight, layout.parent.contiguous(), True)
    return portable.gated_conv(bcx, weight, layout, history)


def rotate(
    qkv: Tensor,
    gains: Tensor | None,
    heads: Heads,
    layout: Layout,
    seen: Tensor | None,
    base: float | None,
    eps: float,
) -> Tensor:
    """Normalise each query and key if there are `gains`, and rotate it if there is a `base`."""
    require(qkv.shape[:-1] == layout.depth.shape, "the input and its layout")
    if seen is None and fuses(qkv, gains):
        return fused.Rotate.apply(qkv.contiguous(), gains, heads, layout.depth.contiguous(), base, float(eps))
    return portable.rotate(qkv, gains, heads, layout.positions(seen), base, eps)


def attend(qkv: Tensor, heads: Heads, layout: Layout, past: KeyValues | None) -> Tensor:
    """Softmax attention of each token over its ancestors."""
    require(qkv.shape[:-1] == layout.end.shape, "the input and its layout")
    if past is None and fuses(qkv):
        shallow = int(layout.depth.max()) < DEEPEST if layout.branches else qkv.shape[1] <= _SHORT_ROW
        if shallow and heads.keys == heads.queries:
            return fused.AttendOnPaths.apply(qkv.contiguous(), heads, layout.depth.contiguous())
        return fused.Attend.apply(qkv.contiguous(), heads, layout.end.contiguous())
    return portable.attend(qkv, heads, layout, past)


def attend_on_sphere(
    qkv: Tensor, geometry: portable_h4.Geometry, layout: Layout, past: KeyValues | None
) -> Tensor:
    """H4 attention of each token over its ancestors."""
    require(qkv.shape[:-1] == layout.end.shape, "the input and its layout")
    if past is None and on_gpu(qkv):
        return gpu.attend_on_sphere(qkv, geometry, layout)
    if past is None and all(fuses(qkv, part) for part in geometry):
        return fused_h4.AttendOnSphere.apply(qkv.contiguous(), layout.end.contiguous(), *geometry)
    return portable_h4.attend(qkv, geometry, layout, past)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss of each target in nats; zero where the target is negative."""
    if fuses(logits):
        require(
            targets.shape == logits.shape[:-1] and int(targets.max()) < logits.shape[-1], "logits and targets"
        )
        return fused.CrossEntropy.apply(logits.contiguous(), targets.long().contiguous())
    return portable.cross_entropy(logits, targets)


def round_activations(x: Tensor) -> Tensor:
    """Each row on its own int8 grid. The gradient passes straight through."""
    if on_gpu(x):
        return gpu.round_activations(x)
    return fused.RoundActivations.apply(x.contiguous()) if fuses(x) else portable.round_activations(x)


def round_weights(weight: Tensor, parts: tuple[int, ...]) -> Tensor:
    """Stacked matrices of `parts` rows, each made ternary. The gradient passes straight through."""
    if on_gpu(weight):
        return gpu.round_weights(weight, parts)
    if fuses(weight, weight):
        return fused.RoundWeights.apply(weight, parts)
    return portable.round_weights(weight, parts)
