"""QK-norm and rotary positions, on rows laid out as query heads, key heads, value heads.

Channel i of a head pairs with channel i + size / 2. `gains` is [2, size], for queries and for keys, and
`table` is [positions, size], cosines then sines. Either may be None.
"""

import functools
import math

import numpy as np

from ...errors import PocketError
from .kernel import Kernel, Team, inline, share
from .rows import add_into, clear, copy_scaled, dot
from .target import LANES
from .vector import Pointer, load, splat, store, total


def frequencies(size: int, base: float) -> np.ndarray:
    return (base ** -(np.arange(0, size, 2) / size)).astype(np.float32)


_MOST_ROTATIONS = 2**28


@functools.lru_cache(maxsize=8)
def rotation_table(positions: int, size: int, base: float) -> np.ndarray:
    if positions * size > _MOST_ROTATIONS:
        raise PocketError(f"context times head size passes {_MOST_ROTATIONS:,}, the limit: lower the context")
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies(size, base))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


@inline
def _inverse_rms(head: Pointer, size: int, eps: float) -> np.float32:
    return np.float32(1) / math.sqrt(dot(head, head, size) / np.float32(size) + eps)


@Kernel
def rotate(
    team: Team,
    qkv: Pointer,
    gains: Pointer,
    table: Pointer,
    positions: Pointer,
    out: Pointer,
    rows: int,
    heads: int,
    kv_heads: int,
    size: int,
    eps: float,
) -> None:
    half, turned = size // 2, heads + kv_heads
    for row in share(team, rows):
        start = row * (turned + kv_heads) * size
        for head in range(turned):
            source, target = qkv + (start + head * size), out + (start + head * size)
            if gains is not None:
                scale, gain = _inverse_rms(source, size, eps), gains + (head >= heads) * size
            if table is None:
                for at in range(0, size, LANES):
                    x = load(source + at, size - at)
                    store(
                        target + at, x if gains is None else x * scale * load(gain + at, size - at), size - at
                    )
                continue
            for at in range(0, half, LANES):
                left, angle = half - at, table + (positions[row] * size + at)
                x, y = load(source + at, left), load(source + (half + at), left)
                if gains is not None:
                    x, y = x * scale * load(gain + at, left), y * scale * load(gain + (half + at), left)
                cos, sin = load(angle, left), load(angle + half, left)
                store(target + at, x * cos - y * sin, left)
                store(target + (half + at), y * cos + x * sin, left)
        copy_scaled(qkv + (start + turned * size), out + (start + turned * size), kv_heads * size, 1.0)


@Kernel
def rotate_backward(
    team: Team,
    qkv: Pointer,
    gains: Pointer,
    table: Pointer,
    positions: Pointer,
    d_out: Pointer,
    d_qkv: Pointer,
    scratch: Pointer,
    rows: int,
    heads: int,
    kv_heads: int,
    size: int,
    eps: float,
) -> None:
    """`scratch` is [threads, 4, size]; each thread leaves the gradient of `gains` at the front."""
    half, turned = size // 2, heads + kv_heads
    d_gains = scratch + team[0] * 4 * size
    d_normed = d_gains + 2 * size
    clear(d_gains, 2 * size)
    for row in share(team, rows):
        start = row * (turned + kv_heads) * size
        for head in range(turned):
            first = start + head * size
            if table is None:
                copy_scaled(d_out + first, d_normed, size, 1.0)
            else:
                for at in range(0, half, LANES):
                    left, angle = half - at, table + (positions[row] * size + at)
                    x, y = load(d_out + (first + at), left), load(d_out + (first + half + at), left)
                    cos, sin = load(angle, left), load(angle + half, left)
                    store(d_normed + at, x * cos + y * sin, left)
                    store(d_normed + (half + at), y * cos - x * sin, left)
            if gains is None:
                copy_scaled(d_normed, d_qkv + first, size, 1.0)
                continue
            scale, which, along = _inverse_rms(qkv + first, size, eps), (head >= heads) * size, splat(0)
            for at in range(0, size, LANES):
                left = size - at
                product = load(d_normed + at, left) * load(qkv + (first + at), left) * scale
                add_into(d_gains + (which + at), product, left)
                along += product * load(gains + (which + at), left)
            shrink = total(along) * scale * scale / np.float32(size)
            for at in range(0, size, LANES):
                left = size - at
                d_x = load(d_normed + at, left) * load(gains + (which + at), left) * scale
                store(d_qkv + (first + at), d_x - load(qkv + (first + at), left) * shrink, left)
        copy_scaled(d_out + (start + turned * size), d_qkv + (start + turned * size), kv_heads * size, 1.0)
