"""The operations in plain PyTorch, for every device and dtype. The fused kernels are tested against these."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .constants import constant
from .cpu.rotary import frequencies
from .layout import Layout


class Heads(NamedTuple):
    """How a row divides into query heads, key heads and value heads."""

    queries: int
    keys: int
    size: int

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [batch, heads, time, size]."""
        return (
            qkv.unflatten(-1, (-1, self.size)).transpose(1, 2).split([self.queries, self.keys, self.keys], 1)
        )


class KeyValues(NamedTuple):
    keys: Tensor  # [batch, heads, slots, size]
    values: Tensor
    visible: Tensor  # [batch, slots]: the slots that the next token may attend to


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def add_norm(
    stream: Tensor | None, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dropout: float
) -> tuple[Tensor, Tensor]:
    update = functional.dropout(update, dropout) if dropout else update
    summed = update if stream is None else stream + update
    if bias is None:
        return summed, functional.rms_norm(summed, weight.shape, weight, eps)
    return summed, functional.layer_norm(summed, weight.shape, weight, bias, eps)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up


def pick_rows(rows: Tensor, index: Tensor) -> Tensor:
    """rows[b, index[b, i]], and zeros where the index is negative."""
    picked = rows.gather(1, index.clamp(min=0)[..., None].expand(-1, -1, rows.shape[-1]))
    return torch.where(index[..., None] >= 0, picked, 0)


def last_rows(x: Tensor, earlier: Tensor | None, layout: Layout, count: int) -> Tensor:
    """The `count` rows that lead up to each sequence's end, drawing on the last call's, `earlier`."""
    tail = layout.tail(count)
    rows = pick_rows(x, tail)
    return rows if earlier is None else rows + pick_rows(earlier, torch.where(tail < 0, tail + count, -1))


def short_conv(x: Tensor, weight: Tensor, layout: Layout, history: Tensor | None) -> Tensor:
    (batch, time, width), taps = x.shape, len(weight)
    rows = torch.cat([x.new_zeros(batch, taps - 1, width) if history is None else history, x], 1)
    mixed, source = x * weight[-1], layout.parent
    for tap in range(taps - 2, -1, -1):
        if layout.is_plain:
            mixed = mixed + rows[:, tap : tap + time] * weight[tap]
        else:
            mixed, source = mixed + pick_rows(rows, source + taps - 1) * weight[tap], layout.before(source)
    return mixed


def gated_conv(bcx: Tensor, weight: Tensor, layout: Layout, history: Tensor | None) -> Tensor:
    b, c, x = bcx.chunk(3, -1)
    if history is not None:
        history = torch.mul(*history.chunk(3, -1)[::2])
    return c * short_conv(b * x, weight, layout, history)


def gate(x: Tensor, logits: Tensor | None, gelu: bool) -> Tensor:
    x = functional.gelu(x) if gelu else x
    return x if logits is None else x * logits.sigmoid()


def rotate(
    qkv: Tensor, gains: Tensor | None, heads: Heads, positions: Tensor, base: float | None, eps: float
) -> Tensor:
    turned, values = qkv.unflatten(-1, (-1, heads.size)).split([heads.queries + heads.keys, heads.keys], 2)
    turned = widened(turned)
    if gains is not None:
        gain = torch.cat([gains[0].expand(heads.queries, -1), gains[1].expand(heads.keys, -1)])
        turned = functional.rms_norm(turned, [heads.size], eps=eps) * gain
    if base is not None:
        angles = positions[..., None, None] * constant(frequencies(heads.size, base), qkv, torch.float32)
        cos, sin, (x, y) = angles.cos(), angles.sin(), turned.chunk(2, -1)
        turned = torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
    return torch.cat([turned.to(qkv.dtype), values], 2).flatten(2)


def ancestors_mask(layout: Layout, past: KeyValues | None) -> Tensor | None:
    """[batch, 1, time, slots + time], or None where a causal mask says it all."""
    if past is None and layout.is_plain:
        return None
    mask = layout.sees(torch.arange(layout.end.shape[1], device=layout.end.device)[None])
    if past is not None:
        mask = torch.cat([past.visible[:, None] & layout.continues[..., None], mask], -1)
    return mask[:, None]


def remembered(keys: Tensor, values: Tensor, layout: Layout, past: KeyValues | None) -> KeyValues:
    visible = layout.sees(layout.last[:, None])[:, 0]
    if past is not None:
        keys, values = torch.cat([past.keys, keys], 2), torch.cat([past.values, values], 2)
        visible = torch.cat([past.visible & layout.last_continues()[:, None], visible], 1)
    return KeyValues(keys, values, visible)


def attend(qkv: Tensor, heads: Heads, layout: Layout, past: KeyValues | None) -> Tensor:
    (queries, keys, values), mask = heads.split(qkv), ancestors_mask(layout, past)
    if past is not None:
        keys, values = torch.cat([past.keys, keys], 2), torch.cat([past.values, values], 2)
    mixed = functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, enable_gqa=heads.keys != heads.queries
    )
    return mixed.transpose(1, 2).flatten(2)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    flat = functional.cross_entropy(
        widened(logits).flatten(0, -2), targets.flatten().clamp(min=-1), ignore_index=-1, reduction="none"
    )
    return flat.view(targets.shape)


def ternarise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix as values in {-1, 0, 1} and their one scale."""
    scale = weight.abs().mean() + 1e-8
    return (weight / scale).round().clamp(-1, 1), scale


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return rounded + (x - x.detach())


def round_weights(weight: Tensor, parts: tuple[int, ...]) -> Tensor:
    rounded = [torch.mul(*ternarise(part)) for part in weight.detach().split(list(parts))]
    return _straight_through(weight, torch.cat(rounded))


def round_activations(x: Tensor) -> Tensor:
    exact = widened(x.detach())
    gain = 127 / exact.abs().amax(-1, keepdim=True).clamp(min=1e-8)
    return _straight_through(x, ((exact * gain).round() / gain).to(x.dtype))
