"""Attention over whole sequences, a block of queries at a time, with no time-by-time matrix.

Rows are laid out as query heads, key heads, value heads. Key j is visible to query t if j <= t < end[j].
"""

import math

from .kernel import Kernel, Team, helper, inline, padded, round_up, share
from .matmul import PANEL, multiply
from .rows import MASKED, clear, copy_scaled, dot, gather_rows
from .target import LANES
from .vector import Pointer, Vector, exp, largest, load, maximum, splat, store, total, where_less

BLOCK = 32  # queries at a time; a multiple of PANEL
_TABLES = 7  # per-head copies that the backward pass keeps


def scratch_size(time: int, size: int) -> int:
    """Floats that one thread needs."""
    length = padded(time, BLOCK)
    return _TABLES * length * padded(size, PANEL) + 2 * BLOCK * (length + LANES)


@helper
def transpose(rows: Pointer, wide: int, panels: Pointer, time: int, size: int) -> None:
    """Gathered rows to [time / PANEL, size, PANEL]."""
    for first in range(0, time, PANEL):
        for channel in range(size):
            for lane in range(PANEL):
                panels[first * size + channel * PANEL + lane] = rows[(first + lane) * wide + channel]


@inline
def first_visible(end: Pointer, key: int, query: int) -> int:
    """The start of the first panel, from `key` on, that holds a key visible to this query or a later one."""
    while end[key] <= query:
        key += 1
    return key - key % PANEL


@inline
def visible(scores: Vector, end: Pointer, key: int, query: int) -> Vector:
    # Ends past the query load as zero, which hides the future too.
    return where_less(query, load(end + key, query + 1 - key), scores, MASKED)


@Kernel
def attend(
    team: Team,
    qkv: Pointer,
    end: Pointer,
    out: Pointer,
    softmax_terms: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    batch: int,
    time: int,
    heads: int,
    kv_heads: int,
    size: int,
) -> None:
    """`softmax_terms` is [batch, heads, time, 2]: each query's top score and one over its total weight."""
    stride, wide, length = (heads + 2 * kv_heads) * size, round_up(size, PANEL), round_up(time, BLOCK)
    queries = scratch + team[0] * scratch_stride
    key_panels = queries + length * wide
    values = queries + 2 * length * wide
    mixed = queries + 3 * length * wide
    scores, pitch = queries + _TABLES * length * wide, length + LANES
    for task in share(team, batch * heads):
        index, head = task // heads, task % heads
        sequence, ends = qkv + index * time * stride, end + index * time
        keys = sequence + (heads + head // (heads // kv_heads)) * size
        gather_rows(sequence + head * size, stride, queries, wide, time, size, 1 / math.sqrt(size))
        gather_rows(keys, stride, values, wide, time, size, 1.0)
        transpose(values, wide, key_panels, time, size)
        gather_rows(keys + kv_heads * size, stride, values, wide, time, size, 1.0)
        low = 0
        for first in range(0, time, BLOCK):
            rows, low = min(BLOCK, time - first), first_visible(ends, low, first)
            span = first + rows - low
            block, panels = queries + first * wide, key_panels + low * size
            multiply(
                block, (wide, 1), panels, (size * PANEL, PANEL), scores, pitch, (rows, span, size), False
            )
            for row in range(rows):
                line, peaks, masses = scores + row * pitch, splat(MASKED), splat(0)
                for at in range(0, span, LANES):
                    score = visible(load(line + at, LANES), ends, low + at, first + row)
                    store(line + at, score, LANES)
                    peaks = maximum(peaks, score)
                peak = largest(peaks)
                for at in range(0, span, LANES):
                    weight = exp(load(line + at, LANES) - peak)
                    store(line + at, weight, LANES)
                    masses += weight
                softmax_terms[2 * (task * time + first + row)] = peak
                softmax_terms[2 * (task * time + first + row) + 1] = 1 / total(masses)
            multiply(
                scores, (pitch, 1), values + low * wide, (PANEL, wide), mixed, wide, (rows, size, span), False
            )
            for row in range(rows):
                target = out + ((index * time + first + row) * heads + head) * size
                copy_scaled(
                    mixed + row * wide, target, size, softmax_terms[2 * (task * time + first + row) + 1]
                )


@Kernel
def attend_backward(
    team: Team,
    qkv: Pointer,
    end: Pointer,
    softmax_terms: Pointer,
    d_out: Pointer,
    d_qkv: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    batch: int,
    time: int,
    heads: int,
    kv_heads: int,
    size: int,
) -> None:
    stride, wide, length = (heads + 2 * kv_heads) * size, round_up(size, PANEL), round_up(time, BLOCK)
    table, group, scale, pitch = length * wide, heads // kv_heads, 1 / math.sqrt(size), length + LANES
    queries = scratch + team[0] * scratch_stride
    keys, key_panels, value_panels = queries + table, queries + 2 * table, queries + 3 * table
    d_mixed, d_keys, d_values = queries + 4 * table, queries + 5 * table, queries + 6 * table
    weights = queries + _TABLES * table
    d_scores = weights + BLOCK * pitch
    by_panel, by_row = (size * PANEL, PANEL), (PANEL, wide)
    for task in share(team, batch * kv_heads):
        index, kv_head = task // kv_heads, task % kv_heads
        start, ends = index * time * stride, end + index * time
        key_start = start + (heads + kv_head) * size
        gather_rows(qkv + (key_start + kv_heads * size), stride, keys, wide, time, size, 1.0)
        transpose(keys, wide, value_panels, time, size)
        gather_rows(qkv + key_start, stride, keys, wide, time, size, 1.0)
        transpose(keys, wide, key_panels, time, size)
        clear(d_keys, 2 * table)
        for head in range(kv_head * group, (kv_head + 1) * group):
            out_start = (index * time * heads + head) * size
            stats = softmax_terms + 2 * (index * heads + head) * time
            gather_rows(qkv + (start + head * size), stride, queries, wide, time, size, scale)
            gather_rows(d_out + out_start, heads * size, d_mixed, wide, time, size, 1.0)
            low = 0
            for first in range(0, time, BLOCK):
                rows, low = min(BLOCK, time - first), first_visible(ends, low, first)
                span = first + rows - low
                block, d_block, shape = queries + first * wide, d_mixed + first * wide, (rows, span, size)
                multiply(block, (wide, 1), key_panels + low * size, by_panel, weights, pitch, shape, False)
                multiply(
                    d_block, (wide, 1), value_panels + low * size, by_panel, d_scores, pitch, shape, False
                )
                for row in range(rows):
                    query, line, d_line = first + row, weights + row * pitch, d_scores + row * pitch
                    peak, inverse_mass = stats[2 * query], stats[2 * query + 1]
                    for at in range(0, span, LANES):
                        score = visible(load(line + at, LANES), ends, low + at, query)
                        store(line + at, exp(score - peak) * inverse_mass, LANES)
                    mean = dot(line, d_line, span)
                    for at in range(0, span, LANES):
                        store(
                            d_line + at, load(line + at, LANES) * (load(d_line + at, span - at) - mean), LANES
                        )
                shape = (span, size, rows)
                multiply(weights, (1, pitch), d_block, by_row, d_values + low * wide, wide, shape, True)
                multiply(d_scores, (1, pitch), block, by_row, d_keys + low * wide, wide, shape, True)
                # This block's queries are spent, so their gradient takes their place.
                multiply(
                    d_scores, (pitch, 1), keys + low * wide, by_row, block, wide, (rows, size, span), False
                )
            for token in range(time):
                copy_scaled(
                    queries + token * wide, d_qkv + (start + token * stride + head * size), size, scale
                )
        for token in range(time):
            target = d_qkv + (key_start + token * stride)
            copy_scaled(d_keys + token * wide, target, size, 1.0)
            copy_scaled(d_values + token * wide, target + kv_heads * size, size, 1.0)
