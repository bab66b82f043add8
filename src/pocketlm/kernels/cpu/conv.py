"""The gated short convolution C * conv(B * x), on rows laid out as B, C, x.

Taps follow `parent`, a token's predecessor within its sequence, and stop where it is negative. The weights
are [taps, width], oldest tap first.
"""

from .kernel import Kernel, Team, inline, share
from .rows import add_into, clear, copy_scaled
from .target import LANES
from .vector import Pointer, Vector, load, splat, store


@inline
def _gated_input(bcx: Pointer, token: int, width: int, count: int) -> Vector:
    return load(bcx + token * 3 * width, count) * load(bcx + (token * 3 + 2) * width, count)


@Kernel
def gated_conv(
    team: Team,
    bcx: Pointer,
    weight: Pointer,
    parent: Pointer,
    out: Pointer,
    batch: int,
    time: int,
    width: int,
    taps: int,
    history: int,
) -> None:
    """With one sequence, `bcx` and `parent` may begin with `history` rows that are only read."""
    for row in share(team, batch * time):
        first = row - row % time
        sequence, parents, token = bcx + first * 3 * width, parent + first, history + row - first
        for at in range(0, width, LANES):
            left, mixed, source, tap = width - at, splat(0), token, taps - 1
            while tap >= 0 and source >= 0:
                mixed += load(weight + (tap * width + at), left) * _gated_input(
                    sequence + at, source, width, left
                )
                source, tap = parents[source], tap - 1
            store(
                out + (row * width + at), mixed * load(sequence + ((token * 3 + 1) * width + at), left), left
            )


@Kernel
def gated_conv_backward(
    team: Team,
    bcx: Pointer,
    weight: Pointer,
    parent: Pointer,
    d_out: Pointer,
    d_bcx: Pointer,
    scratch: Pointer,
    batch: int,
    time: int,
    width: int,
    taps: int,
) -> None:
    """`scratch` is [threads, taps + time, width]; each thread leaves its weight gradient at the front."""
    d_weight = scratch + team[0] * (taps + time) * width
    d_gated = d_weight + taps * width
    clear(d_weight, (taps + time) * width)
    for index in share(team, batch):
        first = index * time
        sequence, d_sequence, parents = bcx + first * 3 * width, d_bcx + first * 3 * width, parent + first
        # Backwards, so that a token's successors have all added their part when its turn comes.
        for token in range(time - 1, -1, -1):
            for at in range(0, width, LANES):
                left, b = width - at, token * 3 * width + at
                d_y = load(d_out + ((first + token) * width + at), left)
                d_mixed = d_y * load(sequence + (b + width), left)
                mixed, source, tap = splat(0), token, taps - 1
                while tap >= 0 and source >= 0:
                    gain = load(weight + (tap * width + at), left)
                    gated = _gated_input(sequence + at, source, width, left)
                    mixed += gain * gated
                    add_into(d_weight + (tap * width + at), d_mixed * gated, left)
                    add_into(d_gated + (source * width + at), d_mixed * gain, left)
                    source, tap = parents[source], tap - 1
                d_own = load(d_gated + (token * width + at), left)
                store(d_gated + (token * width + at), splat(0), left)
                store(d_sequence + b, d_own * load(sequence + (b + 2 * width), left), left)
                store(d_sequence + (b + width), d_y * mixed, left)
                store(d_sequence + (b + 2 * width), d_own * load(sequence + b, left), left)


@Kernel
def keep_last_rows(team: Team, buffer: Pointer, rows: int, history: int, width: int) -> None:
    """Move the newest `history` rows to the front, for the next call to read."""
    for _ in share(team, 1):
        copy_scaled(buffer + rows * width, buffer, history * width, 1.0)
