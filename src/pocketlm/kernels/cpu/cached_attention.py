"""Attention over a cache of keys and values, in float32 or in int8 with a scale for each head of each token.

For each key head: keys are [capacity / PANEL, size, PANEL], values [capacity, size rounded up to PANEL], and
scales [2, capacity]. `position[0]` tokens are in the cache before the call.
"""

import math

from .kernel import Kernel, Team, round_up, share
from .matmul import PANEL, multiply
from .quantise import int8_gain
from .rows import MASKED, copy_scaled
from .target import LANES
from .vector import Pointer, count_from, exp, largest, load, maximum, splat, store, total, where_less

BLOCK = 32  # queries at a time


def scratch_size(capacity: int) -> int:
    """Floats that one thread needs."""
    return BLOCK * (capacity + LANES + 1)


@Kernel
def remember(
    team: Team,
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    scales: Pointer,
    position: Pointer,
    rows: int,
    heads: int,
    kv_heads: int,
    size: int,
    capacity: int,
    quantised: bool,
) -> None:
    wide = round_up(size, PANEL)
    for head in share(team, kv_heads):
        for row in range(rows):
            slot, key = position[0] + row, qkv + (row * (heads + 2 * kv_heads) + heads + head) * size
            value, target = key + kv_heads * size, values + (head * capacity + slot) * wide
            key_gain, value_gain = (int8_gain(key, size), int8_gain(value, size)) if quantised else (1.0, 1.0)
            scales[2 * head * capacity + slot] = 1 / (key_gain * math.sqrt(size))
            scales[(2 * head + 1) * capacity + slot] = 1 / value_gain
            # The key is rounded in the value's place, and spread over its column from there.
            copy_scaled(key, target, size, key_gain)
            column = keys + ((head * capacity + slot - slot % PANEL) * size + slot % PANEL)
            for channel in range(size):
                column[channel * PANEL] = target[channel]
            copy_scaled(value, target, size, value_gain)


@Kernel
def attend_cached(
    team: Team,
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    scales: Pointer,
    position: Pointer,
    out: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    rows: int,
    heads: int,
    kv_heads: int,
    size: int,
    capacity: int,
) -> None:
    stride, wide, blocks = (heads + 2 * kv_heads) * size, round_up(size, PANEL), (rows + BLOCK - 1) // BLOCK
    inverse_masses = scratch + team[0] * scratch_stride
    scores = inverse_masses + BLOCK
    for task in share(team, heads * blocks):
        head, first = task // blocks, task % blocks * BLOCK
        kv_head, count = head // (heads // kv_heads), min(BLOCK, rows - first)
        span, key_scales = position[0] + first + count, scales + 2 * kv_head * capacity
        pitch = round_up(span, PANEL) + LANES
        queries, panels = qkv + (first * stride + head * size), keys + kv_head * capacity * size
        multiply(
            queries, (stride, 1), panels, (size * PANEL, PANEL), scores, pitch, (count, span, size), False
        )
        for row in range(count):
            line, visible = scores + row * pitch, span - count + row + 1
            peaks, masses = splat(MASKED), splat(0)
            for at in range(0, span, LANES):
                score = where_less(
                    count_from(at), visible, load(line + at, LANES) * load(key_scales + at, LANES), MASKED
                )
                store(line + at, score, LANES)
                peaks = maximum(peaks, score)
            peak = largest(peaks)
            for at in range(0, span, LANES):
                weight = exp(load(line + at, LANES) - peak)
                store(line + at, weight * load(key_scales + (capacity + at), LANES), LANES)
                masses += weight
            inverse_masses[row] = 1 / total(masses)
        target, table = out + (first * heads + head) * size, values + kv_head * capacity * wide
        multiply(scores, (pitch, 1), table, (PANEL, wide), target, heads * size, (count, size, span), False)
        for row in range(count):
            copy_scaled(target + row * heads * size, target + row * heads * size, size, inverse_masses[row])
