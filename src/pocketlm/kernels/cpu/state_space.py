"""A time-invariant system, h = A h + B u and y = C h + D u, fused from input to output.

Tokens go in blocks that stay in cache: one product brings a block into the state's space, the recurrence
runs over it in place, and another product takes it out. States are rows of `size` floats, a multiple of
PANEL, of which the first `used`, a multiple of LANES, count. `into` is Bᵀ as [width, size], and
`out_of` is Cᵀ as [size, width rounded up to PANEL].

A is either `dense`, stored transposed, or `factors`: rows a, b, then the columns of P, for
A = R (I - P Pᵀ), where R h = a * h + b * (h with neighbours swapped). The other one is None.
"""

from .kernel import Kernel, Team, inline, padded, round_up, share
from .matmul import PANEL, multiply
from .rows import add_into, clear, copy_scaled, dot, flushed, gather_rows
from .target import LANES
from .vector import Pointer, load, store, swap_pairs

BLOCK = 64
CONTINUES = -1  # the parent is the last token of the incoming state


def scratch_size(width: int, size: int) -> int:
    """Floats that one thread needs."""
    return BLOCK * (3 * padded(width, PANEL) + size) + 3 * size


@inline
def _add_multiple(target: Pointer, source: Pointer, scale: float, size: int) -> None:
    for at in range(0, size, LANES):
        add_into(target + at, load(source + at, LANES) * scale, LANES)


@inline
def _contract(h: Pointer, factors: Pointer, out: Pointer, size: int, used: int, rank: int) -> None:
    """out = (I - P Pᵀ) h."""
    copy_scaled(h, out, used, 1.0)
    for column in range(2, 2 + rank):
        _add_multiple(out, factors + column * size, -dot(factors + column * size, h, used), used)


@inline
def _add_transition(
    h: Pointer,
    target: Pointer,
    dense: Pointer,
    factors: Pointer,
    spare: Pointer,
    size: int,
    used: int,
    rank: int,
) -> None:
    """target += A h: the step."""
    if dense is not None:
        multiply(h, (0, 1), dense, (PANEL, size), target, 0, (1, used, used), True)
    if factors is not None:
        _contract(h, factors, spare, size, used, rank)
        for at in range(0, used, LANES):
            x = load(spare + at, LANES)
            turned = load(factors + at, LANES) * x + load(factors + (size + at), LANES) * swap_pairs(x)
            add_into(target + at, turned, LANES)


@inline
def _transition_backward(
    h: Pointer,
    g: Pointer,
    d_h: Pointer,
    dense: Pointer,
    factors: Pointer,
    d_transition: Pointer,
    spare: Pointer,
    size: int,
    used: int,
    rank: int,
) -> None:
    """d_h = Aᵀ g, and A's gradient. Here `dense` is A itself."""
    if dense is not None:
        multiply(g, (0, 1), dense, (PANEL, size), d_h, 0, (1, used, used), False)
        for row in range(used):
            _add_multiple(d_transition + row * size, h, g[row], used)
    if factors is not None:
        _contract(h, factors, spare, size, used, rank)
        for at in range(0, used, LANES):
            x, d_y = load(spare + at, LANES), load(g + at, LANES)
            add_into(d_transition + at, d_y * x, LANES)
            add_into(d_transition + (size + at), d_y * swap_pairs(x), LANES)
            d_x = load(factors + at, LANES) * d_y + swap_pairs(load(factors + (size + at), LANES) * d_y)
            store(spare + at, d_x, LANES)
            store(d_h + at, d_x, LANES)
        for column in range(2, 2 + rank):
            p, d_p = factors + column * size, d_transition + column * size
            along_h, along_d = dot(p, h, used), dot(p, spare, used)
            for at in range(0, used, LANES):
                add_into(d_p + at, load(spare + at, LANES) * -along_h - load(h + at, LANES) * along_d, LANES)
                add_into(d_h + at, load(p + at, LANES) * -along_d, LANES)


@Kernel
def scan(
    team: Team,
    u: Pointer,
    into: Pointer,
    out_of: Pointer,
    skip: Pointer,
    dense: Pointer,
    factors: Pointer,
    parent: Pointer,
    initial: Pointer,
    states: Pointer,
    y: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    batch: int,
    time: int,
    width: int,
    size: int,
    used: int,
    rank: int,
) -> None:
    """Writes each token's state to `states`. It goes on from its parent's, from `initial`, or from zero."""
    wide = round_up(width, PANEL)
    inputs = scratch + team[0] * scratch_stride
    outputs, spare = inputs + BLOCK * wide, inputs + 2 * BLOCK * wide
    for index in share(team, batch):
        for first in range(index * time, (index + 1) * time, BLOCK):
            rows, block = min(BLOCK, (index + 1) * time - first), states + first * size
            gather_rows(u + first * width, width, inputs, wide, rows, width, 1.0)
            multiply(inputs, (wide, 1), into, (PANEL, size), block, size, (rows, used, width), False)
            for row in range(rows):
                source = parent[first + row]
                if source >= CONTINUES:
                    before = initial + index * size if source < 0 else states + (index * time + source) * size
                    _add_transition(before, block + row * size, dense, factors, spare, size, used, rank)
            multiply(block, (size, 1), out_of, (PANEL, wide), outputs, wide, (rows, wide, used), False)
            for row in range(rows):
                for at in range(0, width, LANES):
                    direct = load(inputs + (row * wide + at), LANES) * load(skip + at, width - at)
                    store(
                        y + ((first + row) * width + at),
                        load(outputs + (row * wide + at), LANES) + direct,
                        width - at,
                    )


@Kernel
def scan_backward(
    team: Team,
    u: Pointer,
    d_y: Pointer,
    write: Pointer,
    read: Pointer,
    skip: Pointer,
    dense: Pointer,
    factors: Pointer,
    parent: Pointer,
    last: Pointer,
    initial: Pointer,
    states: Pointer,
    d_final: Pointer,
    d_initial: Pointer,
    d_u: Pointer,
    sums: Pointer,
    sums_stride: int,
    scratch: Pointer,
    scratch_stride: int,
    batch: int,
    time: int,
    width: int,
    size: int,
    used: int,
    rank: int,
) -> None:
    """The transposed recurrence in reverse, for rows in which a token's parent is the one before it, or none.

    `write` is B as [size, wide] and `read` is C as [width, size]. A thread's `sums` start at zero, and
    take the gradients of Bᵀ, C, D and A in that order.
    """
    wide = round_up(width, PANEL)
    inputs, d_into = scratch + team[0] * scratch_stride, sums + team[0] * sums_stride
    d_outputs, d_inputs, d_block = inputs + BLOCK * wide, inputs + 2 * BLOCK * wide, inputs + 3 * BLOCK * wide
    carried, spare = d_block + BLOCK * size, d_block + (BLOCK + 1) * size
    d_read, d_skip = d_into + width * size, d_into + 2 * width * size
    d_transition, by_state = d_skip + wide, (PANEL, size)
    for index in share(team, batch):
        clear(carried, size)
        for start in range((time - 1) // BLOCK * BLOCK, -1, -BLOCK):
            rows, first = min(BLOCK, time - start), index * time + start
            gather_rows(u + first * width, width, inputs, wide, rows, width, 1.0)
            gather_rows(d_y + first * width, width, d_outputs, wide, rows, width, 1.0)
            multiply(d_outputs, (wide, 1), read, by_state, d_block, size, (rows, used, width), False)
            for row in range(rows - 1, -1, -1):
                g, source = d_block + row * size, parent[first + row]
                for at in range(0, used, LANES):
                    add_into(g + at, flushed(load(carried + at, LANES)), LANES)
                if start + row == last[index]:
                    _add_multiple(g, d_final + index * size, 1.0, used)
                if source >= CONTINUES:
                    before = initial + index * size if source < 0 else states + (first + row - 1) * size
                    _transition_backward(
                        before, g, carried, dense, factors, d_transition, spare, size, used, rank
                    )
                else:
                    clear(carried, size)
            shape = (width, used, rows)
            multiply(inputs, (1, wide), d_block, by_state, d_into, size, shape, True)
            multiply(d_outputs, (1, wide), states + first * size, by_state, d_read, size, shape, True)
            multiply(d_block, (size, 1), write, (PANEL, wide), d_inputs, wide, (rows, wide, used), False)
            for row in range(rows):
                for at in range(0, width, LANES):
                    place, left = row * wide + at, width - at
                    d_out = load(d_outputs + place, LANES)
                    add_into(d_skip + at, d_out * load(inputs + place, LANES), LANES)
                    d_in = load(d_inputs + place, LANES) + d_out * load(skip + at, left)
                    store(d_u + ((first + row) * width + at), d_in, left)
        if last[index] < 0:
            _add_multiple(carried, d_final + index * size, 1.0, used)
        copy_scaled(carried, d_initial + index * size, size, 1.0)


@Kernel
def keep_final_state(team: Team, states: Pointer, state: Pointer, rows: int, size: int) -> None:
    for _ in share(team, 1):
        copy_scaled(states + (rows - 1) * size, state, size, 1.0)
