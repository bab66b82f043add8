"""The CPU kernels as autograd functions. Each pass over memory here replaces several in `portable`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .cpu import activations, attention, conv, loss, norm, path_attention, quantise, rotary
from .cpu.kernel import Kernel, padded
from .cpu.launch import openmp_of, run_on_threads
from .portable import Heads


def launch(kernel: Kernel, *arguments: Any) -> None:
    """Run a kernel on PyTorch's threads. Tensors must be contiguous."""
    team = openmp_of(torch._C.__file__)
    (team.run if team else run_on_threads)(kernel.bind(*arguments), torch.get_num_threads())


def _product_dtype(x: Tensor) -> torch.dtype:
    """What the next matrix product will read, so that autocast has nothing left to convert."""
    lowered = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return torch.bfloat16 if lowered else x.dtype


def thread_scratch(size: int) -> tuple[Tensor, int]:
    """Private floats for each thread, and the stride between them."""
    stride = padded(size, 16)
    return torch.empty(torch.get_num_threads(), stride, dtype=torch.float32), stride


def sums_per_thread(*shape: int) -> Tensor:
    # Zeros, because OpenMP may grant fewer threads than were asked for.
    return torch.zeros(torch.get_num_threads(), *shape, dtype=torch.float32)


def _rows(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


class AddNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor | None,
        update: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        dropout: float,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        summed = torch.empty_like(update, dtype=torch.float32)
        out = torch.empty_like(update, dtype=_product_dtype(summed))
        scales = summed.new_empty(*update.shape[:-1], 2)
        ctx.drop = (dropout, int(torch.randint(2**31, ())) if dropout else 0)
        ctx.update_dtype, ctx.out_dtype, ctx.has_stream = update.dtype, out.dtype, stream is not None
        launch(
            norm.add_norm, stream, update, weight, bias, summed, out, scales, *_rows(update), eps, *ctx.drop
        )
        ctx.save_for_backward(summed, weight, bias, scales)
        return summed, out

    @staticmethod
    def backward(ctx: Any, d_summed: Tensor | None, d_out: Tensor | None) -> Any:
        summed, weight, bias, scales = ctx.saved_tensors
        d_summed = None if d_summed is None else d_summed.contiguous()
        d_out = torch.zeros_like(summed, dtype=ctx.out_dtype) if d_out is None else d_out.contiguous()
        d_stream, d_update = torch.empty_like(summed), torch.empty_like(summed, dtype=ctx.update_dtype)
        d_weights = sums_per_thread(3, len(weight))
        gradients = (d_summed, d_out, d_stream, d_update, d_weights)
        launch(norm.add_norm_backward, summed, weight, bias, scales, *gradients, *_rows(summed), *ctx.drop)
        d_weight, d_bias, _ = d_weights.sum(0)
        return (
            d_stream if ctx.has_stream else None,
            d_update,
            d_weight,
            None if bias is None else d_bias,
            None,
            None,
        )


class SwiGLU(Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        launch(activations.swiglu, gate_up, out, *_rows(out))
        ctx.save_for_backward(gate_up)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        (gate_up,) = ctx.saved_tensors
        d_gate_up = torch.empty_like(gate_up)
        launch(activations.swiglu_backward, gate_up, d_out.contiguous(), d_gate_up, *_rows(d_out))
        return d_gate_up


class Gate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, logits: Tensor | None, gelu: bool) -> Tensor:
        out, ctx.sizes = torch.empty_like(x), (*_rows(x), gelu or None)
        launch(activations.gate, x, logits, out, *ctx.sizes)
        ctx.save_for_backward(x, logits)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        gradients = [None if saved is None else torch.empty_like(saved) for saved in ctx.saved_tensors]
        launch(activations.gate_backward, *ctx.saved_tensors, d_out.contiguous(), *gradients, *ctx.sizes)
        return *gradients, None


class ShortConv(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, parent: Tensor, gated: bool) -> Tensor:
        out = x.new_empty(*parent.shape, weight.shape[1])
        ctx.sizes = (*out.shape, len(weight), gated or None)
        launch(conv.short_conv, x, weight, parent, out, *ctx.sizes, 0)
        ctx.save_for_backward(x, weight, parent)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        (x, weight, parent), (_, time, width, taps, _) = ctx.saved_tensors, ctx.sizes
        d_x, scratch = torch.empty_like(x), sums_per_thread(taps + time, width)
        launch(conv.short_conv_backward, x, weight, parent, d_out.contiguous(), d_x, scratch, *ctx.sizes)
        return d_x, scratch[:, :taps].sum(0), None, None


class Rotate(Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        gains: Tensor | None,
        heads: Heads,
        positions: Tensor,
        base: float | None,
        eps: float,
    ) -> Tensor:
        ctx.table = None if base is None else rotary.rotation_table(qkv.shape[1], heads.size, base)
        ctx.sizes, ctx.size = (positions.numel(), *heads, eps), heads.size
        out = torch.empty_like(qkv)
        launch(rotary.rotate, qkv, gains, ctx.table, positions, out, *ctx.sizes)
        ctx.save_for_backward(qkv, gains, positions)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        qkv, gains, positions = ctx.saved_tensors
        d_qkv, scratch = torch.empty_like(qkv), sums_per_thread(4, ctx.size)
        inputs = (qkv, gains, ctx.table, positions)
        launch(rotary.rotate_backward, *inputs, d_out.contiguous(), d_qkv, scratch, *ctx.sizes)
        return d_qkv, None if gains is None else scratch[:, :2].sum(0), None, None, None, None


class Attend(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: Heads, end: Tensor) -> Tensor:
        batch, time, _ = qkv.shape
        end, out = end.int(), qkv.new_empty(batch, time, heads.queries * heads.size)
        softmax_terms = qkv.new_empty(batch, heads.queries, time, 2, dtype=torch.float32)
        ctx.sizes, ctx.scratch_size = (batch, time, *heads), attention.scratch_size(time, heads.size)
        launch(attention.attend, qkv, end, out, softmax_terms, *thread_scratch(ctx.scratch_size), *ctx.sizes)
        ctx.save_for_backward(qkv, end, softmax_terms)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        saved = ctx.saved_tensors
        d_qkv = torch.empty_like(saved[0])
        launch(
            attention.attend_backward,
            *saved,
            d_out.contiguous(),
            d_qkv,
            *thread_scratch(ctx.scratch_size),
            *ctx.sizes,
        )
        return d_qkv, None, None


class AttendOnPaths(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: Heads, depth: Tensor) -> Tensor:
        out = qkv.new_empty(*depth.shape, heads.queries * heads.size)
        ctx.sizes, ctx.scratch_size = (
            (*depth.shape, heads.queries, heads.size),
            path_attention.scratch_size(heads.size),
        )
        launch(path_attention.attend, qkv, depth, out, *thread_scratch(ctx.scratch_size), *ctx.sizes)
        ctx.save_for_backward(qkv, depth)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        d_qkv, scratch = torch.empty_like(ctx.saved_tensors[0]), thread_scratch(ctx.scratch_size)
        launch(
            path_attention.attend_backward,
            *ctx.saved_tensors,
            d_out.contiguous(),
            d_qkv,
            *scratch,
            *ctx.sizes,
        )
        return d_qkv, None, None


class CrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        losses, log_masses = (torch.empty_like(targets, dtype=torch.float32) for _ in range(2))
        launch(loss.cross_entropy, logits, targets, losses, log_masses, None, *_rows(logits))
        ctx.save_for_backward(logits, targets, log_masses)
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> Any:
        saved = ctx.saved_tensors
        d_logits = torch.empty_like(saved[0])
        launch(loss.cross_entropy_backward, *saved, d_losses.contiguous(), d_logits, *_rows(d_logits))
        return d_logits, None


class RoundActivations(Function):
    @staticmethod
    def forward(_ctx: Any, x: Tensor) -> Tensor:
        out = torch.empty_like(x, dtype=_product_dtype(x))
        launch(quantise.round_activations, x, out, *_rows(x))
        return out

    @staticmethod
    def backward(_ctx: Any, d_out: Tensor) -> Any:
        return d_out


class RoundWeights(Function):
    @staticmethod
    def forward(_ctx: Any, weight: Tensor, parts: tuple[int, ...]) -> Tensor:
        out = torch.empty_like(weight, dtype=_product_dtype(weight))
        for source, target in zip(weight.split(list(parts)), out.split(list(parts)), strict=True):
            launch(quantise.round_weights, source, target, source.numel())
        return out

    @staticmethod
    def backward(_ctx: Any, d_out: Tensor) -> Any:
        return d_out, None
