"""H4 attention in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .cpu.sphere import OFFSET, STEEPNESS
from .layout import Layout
from .portable import KeyValues, ancestors_mask, widened


class Geometry(NamedTuple):
    nudge: Tensor  # [heads, 4, 4]
    bonus: Tensor  # [heads, 16]
    temperature: Tensor  # [heads]
    roots: Tensor  # [4, 4]


def split_heads(qkv: Tensor, heads: int) -> list[Tensor]:
    """Queries, keys and values, each [batch, heads, time, size]."""
    parts = qkv.split([4 * heads, 4 * heads, qkv.shape[-1] - 8 * heads], -1)
    return [part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts]


def _on_sphere(x: Tensor) -> Tensor:
    return functional.normalize(x + functional.pad(x.new_full([1], OFFSET), (0, 3)), dim=-1)


def _bias(keys: Tensor, bonus: Tensor, roots: Tensor) -> Tensor:
    """The bonuses, blended across one wall after another."""
    blend = bonus[:, None]
    for side in torch.sigmoid(STEEPNESS * keys @ roots.T).split(1, -1):
        blend = torch.lerp(blend[..., ::2], blend[..., 1::2], side)
    return blend


def placed(qkv: Tensor, geometry: Geometry, past: KeyValues | None) -> tuple[Tensor, Tensor, Tensor]:
    """Queries and keys whose plain product is the score (the bias is a fifth coordinate), and values."""
    queries, keys, values = split_heads(widened(qkv), len(geometry.nudge))
    nudge, bonus, temperature, roots = (part.to(queries.dtype) for part in geometry)
    if past is not None:
        keys, values = torch.cat([past.keys, keys], 2), torch.cat([past.values, values], 2)
    with torch.autocast(qkv.device.type, enabled=False):  # bfloat16 would blur a sharp head
        keys = _on_sphere(keys)
        queries = functional.pad(_on_sphere(queries @ nudge) * temperature[:, None, None], (0, 1), value=1)
        return queries, torch.cat([keys, _bias(keys, bonus, roots)], -1), values


def mix(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    size = values.shape[-1]
    # To avoid a score matrix, PyTorch wants one size for all three.
    q, k, v = (functional.pad(part, (0, max(size, 8) - part.shape[-1])) for part in (queries, keys, values))
    with torch.autocast(values.device.type, enabled=False):
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=1)
    return mixed[..., :size]


def attend(qkv: Tensor, geometry: Geometry, layout: Layout, past: KeyValues | None) -> Tensor:
    mixed = mix(*placed(qkv, geometry, past), ancestors_mask(layout, past))
    return mixed.transpose(1, 2).flatten(2).to(qkv.dtype)
