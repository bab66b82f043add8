"""Attention as research on tries changes it: cut gradients, and one more key for each query."""

import dataclasses

import torch
from torch import Tensor

from .layout import Layout
from .portable import Heads, KeyValues, ancestors_mask


def attend(
    qkv: Tensor, cut_qkv: Tensor | None, heads: Heads, layout: Layout, past: KeyValues | None
) -> Tensor:
    """`cut_qkv` equals `qkv` but passes less gradient. Ancestors on earlier edges are read from it."""
    queries, keys, values = heads.split(qkv)
    mask = ancestors_mask(dataclasses.replace(layout, is_plain=False), past)
    assert mask is not None
    if cut_qkv is not None:
        assert layout.edge is not None and past is None
        _, cut_keys, cut_values = heads.split(cut_qkv)
        same = (layout.edge[:, :, None] == layout.edge[:, None])[:, None]
        keys = torch.cat([keys, cut_keys], 2)
        values = torch.cat([values, cut_values], 2)
        mask = torch.cat([mask & same, mask & ~same], 3)
    if past is not None:
        keys, values = torch.cat([past.keys, keys], 2), torch.cat([past.values, values], 2)
    if heads.keys != heads.queries:
        keys, values = (part.repeat_interleave(heads.queries // heads.keys, 1) for part in (keys, values))
    queries = queries * heads.size**-0.5
    scores = (queries @ keys.mT).masked_fill(~mask, -torch.inf)
    if layout.slot is None:
        return (scores.softmax(-1) @ values).transpose(1, 2).flatten(2)
    key, value = layout.slot.unflatten(-1, (-1, heads.size)).transpose(1, 2).chunk(2, 1)
    weights = torch.cat([scores, (queries * key).sum(-1, keepdim=True).to(scores.dtype)], -1).softmax(-1)
    return (weights[..., :-1] @ values + weights[..., -1:] * value).transpose(1, 2).flatten(2)
