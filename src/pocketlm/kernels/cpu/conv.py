"""Short causal convolutions: plain, or gated as C * conv(B * x) on rows laid out as B, C, x.

`gated` is True or None, so that each form is compiled without the other. Taps follow `parent`, a token's
predecessor within its sequence, and stop where it is negative. The weights are [taps, width], oldest first.
"""

from .kernel import Kernel, Team, inline, share
from .rows import add_into, copy_scaled
from .target import LANES
from .vector import Pointer, Vector, load, splat, store


@inline
def _input(row: Pointer, width: int, count: int, gated: bool | None) -> Vector:
    return load(row, count) if gated is None else load(row, count) * load(row + 2 * width, count)


@Kernel
def short_conv(
    team: Team,
    x: Pointer,
    weight: Pointer,
    parent: Pointer,
    out: Pointer,
    batch: int,
    time: int,
    width: int,
    taps: int,
    gated: bool | None,
    history: int,
) -> None:
    """With one sequence, `x` and `parent` may begin with `history` rows that are only read."""
    stride = width if gated is None else 3 * width
    for row in share(team, batch * time):
        first = row - row % time
        sequence, parents, token = x + first * stride, parent + first, history + row - first
        for at in range(0, width, LANES):
            left, mixed, source, tap = width - at, splat(0), token, taps - 1
            while tap >= 0 and source >= 0:
                value = _input(sequence + (source * stride + at), width, left, gated)
                mixed += load(weight + (tap * width + at), left) * value
                source, tap = parents[source], tap - 1
            if gated is not None:
                mixed *= load(sequence + (token * stride + width + at), left)
            store(out + (row * width + at), mixed, left)


@Kernel
def short_conv_backward(
    team: Team,
    x: Pointer,
    weight: Pointer,
    parent: Pointer,
    d_out: Pointer,
    d_x: Pointer,
    scratch: Pointer,
    batch: int,
    time: int,
    width: int,
    taps: int,
    gated: bool | None,
) -> None:
    """`scratch` is zeros of [threads, taps + time, width]; each thread's weight gradient ends up in front."""
    stride = width if gated is None else 3 * width
    d_weight = scratch + team[0] * (taps + time) * width
    d_inputs = d_weight + taps * width
    parts = team[1] if batch % team[1] else 1  # a merged batch may be one row, so threads share its channels
    for task in share(team, batch * parts):
        first, vectors = task // parts * time, share((task % parts, parts), (width + LANES - 1) // LANES)
        sequence, d_sequence, parents = x + first * stride, d_x + first * stride, parent + first
        # Backwards, so that a token's successors have all added their part when its turn comes.
        for token in range(time - 1, -1, -1):
            for at in range(vectors.start * LANES, vectors.stop * LANES, LANES):
                left, own = width - at, token * stride + at
                d_y = load(d_out + ((first + token) * width + at), left)
                d_mixed = d_y if gated is None else d_y * load(sequence + (own + width), left)
                mixed, source, tap = splat(0), token, taps - 1
                while tap >= 0 and source >= 0:
                    gain = load(weight + (tap * width + at), left)
                    value = _input(sequence + (source * stride + at), width, left, gated)
                    mixed += gain * value
                    add_into(d_weight + (tap * width + at), d_mixed * value, left)
                    add_into(d_inputs + (source * width + at), d_mixed * gain, left)
                    source, tap = parents[source], tap - 1
                d_own = load(d_inputs + (token * width + at), left)
                if gated is None:
                    store(d_sequence + own, d_own, left)
                else:
                    store(d_sequence + own, d_own * load(sequence + (own + 2 * width), left), left)
                    store(d_sequence + (own + width), d_y * mixed, left)
                    store(d_sequence + (own + 2 * width), d_own * load(sequence + own, left), left)
                store(d_inputs + (token * width + at), splat(0), left)


@Kernel
def copy_rows(team: Team, source: Pointer, target: Pointer, rows: int, width: int) -> None:
    for row in share(team, rows):
        copy_scaled(source + row * width, target + row * width, width, 1.0)


@Kernel
def keep_last_rows(team: Team, buffer: Pointer, rows: int, history: int, width: int) -> None:
    """Move the newest `history` rows to the front, for the next call to read."""
    for _ in share(team, 1):
        copy_scaled(buffer + rows * width, buffer, history * width, 1.0)


@Kernel
def split_rows(
    team: Team, source: Pointer, left: Pointer, right: Pointer, rows: int, first: int, second: int
) -> None:
    for row in share(team, rows):
        copy_scaled(source + row * (first + second), left + row * first, first, 1.0)
        copy_scaled(source + (row * (first + second) + first), right + row * second, second, 1.0)
