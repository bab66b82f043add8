"""Attention in both directions within each of several sequences, for pretrained encoders."""

import math

from .attention import BLOCK, transpose
from .kernel import Kernel, Team, padded, round_up, share
from .matmul import PANEL, multiply
from .rows import MASKED, add_into, copy_scaled, gather_rows
from .target import LANES
from .vector import Pointer, exp, largest, load, maximum, splat, store, total


def scratch_size(time: int, size: int) -> int:
    """Floats that one thread needs."""
    length = padded(time, PANEL)
    return 2 * length * padded(size, PANEL) + BLOCK * (length + LANES + 1)


@Kernel
def attend_both_ways(
    team: Team,
    qkv: Pointer,
    bounds: Pointer,
    biases: Pointer,
    out: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    heads: int,
    size: int,
    longest: int,
    first_only: bool,
) -> None:
    """`bounds` holds the number of sequences, then the row at which each starts, then the last one's end.

    `biases` is [heads, 2 * longest], by the key's place less the query's, plus `longest`. With `first_only`,
    only each sequence's first token attends, and `out` has a row for each sequence.
    """
    width, wide, sequences = heads * size, round_up(size, PANEL), bounds[0]
    inverse_masses = scratch + team[0] * scratch_stride
    for task in share(team, heads * sequences):
        head, index = task // sequences, task % sequences  # so that every thread gets all the lengths
        start, time = bounds[1 + index], bounds[2 + index] - bounds[1 + index]
        queries, length = qkv + (3 * start * width + head * size), round_up(time, PANEL)
        keys, pitch = inverse_masses + BLOCK, length + LANES
        values, scores = keys + length * wide, keys + 2 * length * wide
        gather_rows(queries + width, 3 * width, values, wide, time, size, 1 / math.sqrt(size))
        transpose(values, wide, keys, time, size)
        gather_rows(queries + 2 * width, 3 * width, values, wide, time, size, 1.0)
        for first in range(0, 1 if first_only else time, BLOCK):
            rows, block = 1 if first_only else min(BLOCK, time - first), queries + 3 * first * width
            multiply(
                block, (3 * width, 1), keys, (size * PANEL, PANEL), scores, pitch, (rows, time, size), False
            )
            for row in range(rows):
                line, peaks, masses = scores + row * pitch, splat(MASKED), splat(0)
                if biases is not None:
                    by_key = biases + ((2 * head + 1) * longest - first - row)
                    for at in range(0, time, LANES):
                        add_into(line + at, load(by_key + at, time - at), time - at)
                store(line + time, peaks, LANES)
                for at in range(0, time, LANES):
                    peaks = maximum(peaks, load(line + at, LANES))
                peak = largest(peaks)
                for at in range(0, time, LANES):
                    weight = exp(load(line + at, LANES) - peak)
                    store(line + at, weight, LANES)
                    masses += weight
                inverse_masses[row] = 1 / total(masses)
            target = out + ((index if first_only else start + first) * width + head * size)
            multiply(scores, (pitch, 1), values, (PANEL, wide), target, width, (rows, size, time), False)
            for row in range(rows):
                copy_scaled(target + row * width, target + row * width, size, inverse_masses[row])
