"""A head and its cross-entropy, some rows at a time, so that the logits never exist all at once."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from . import ops

_LOGITS_AT_ONCE = {"cpu": 2**23, "other": 2**27}


def rows_at_once(classes: int, device: torch.device) -> int:
    return max(16, _LOGITS_AT_ONCE.get(device.type, _LOGITS_AT_ONCE["other"]) // classes // 16 * 16)


class _InChunks(Function):
    """The loss is a sum, so each chunk's gradient can be taken as soon as its logits exist."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
        size, kind = rows_at_once(len(weight), hidden.device), hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        total, lowered = weight.new_zeros(()), weight.to(dtype)
        d_hidden, d_weight = torch.empty_like(hidden), torch.zeros_like(weight)
        d_bias = None if bias is None else torch.zeros_like(bias)
        for rows, wanted, d_rows in zip(*(x.split(size) for x in (hidden, targets, d_hidden)), strict=True):
            logits = functional.linear(rows := rows.to(dtype), lowered, bias).requires_grad_()
            with torch.enable_grad():
                (d_logits,) = torch.autograd.grad(loss := ops.cross_entropy(logits, wanted).sum(), logits)
            total += loss
            d_rows.copy_(d_logits @ lowered)
            d_weight += d_logits.T @ rows
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=d_bias.dtype)
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> Any:
        return *(None if part is None else part * d_total.to(part.dtype) for part in ctx.saved_tensors), None


def summed_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """Of [rows, width] and [rows]. A negative target has no loss."""
    if len(hidden) <= rows_at_once(len(weight), hidden.device):
        return ops.cross_entropy(functional.linear(hidden, weight, bias), targets).sum()
    return _InChunks.apply(hidden, weight, bias, targets)
