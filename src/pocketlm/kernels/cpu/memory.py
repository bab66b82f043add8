"""A matrix memory for each head, S [size, depth], under three gates a token: keep, shift and write.

    w = write * (v - keep * Sᵀ k)      the second term only if `erases`
    S = keep * S + shift * (S moved down a row) + k wᵀ
    y = Sᵀ q

Rows of `qk` hold every head's query, then every head's key. `erases` is True or None.
"""

from .kernel import Kernel, Team, helper, inline, padded, round_up, share
from .rows import add_into, clear, copy_scaled, flushed, gather_rows, sigmoid
from .target import LANES
from .vector import Pointer, Vector, exp, load, splat, store, total, where_less

SEGMENT = 32  # the backward pass recomputes this many states at a time, so that they stay in cache


def scratch_size(size: int, depth: int, time: int | None = None) -> int:
    """Floats that one thread needs; with `time`, for the backward pass."""
    states = 1 if time is None else 2 + SEGMENT + padded(time, SEGMENT) // SEGMENT
    return states * size * padded(depth, LANES) + 2 * padded(size, LANES) * (1 + LANES)


@inline
def _recall(state: Pointer, key: Pointer, size: int, wide: int) -> Vector:
    """One vector of Sᵀ k. Two sums, so that neither waits for the other."""
    even, odd = splat(0), splat(0)
    for row in range(0, size - 1, 2):
        even += load(state + row * wide, LANES) * key[row]
        odd += load(state + (row + 1) * wide, LANES) * key[row + 1]
    return even + odd + load(state + (size - 1) * wide, LANES) * key[size - 1] if size % 2 else even + odd


@helper
def _step(
    before: Pointer,
    after: Pointer,
    key: Pointer,
    v: Pointer,
    gates: Pointer,
    size: int,
    depth: int,
    erases: bool | None,
) -> None:
    keep, shift, write, wide = gates[0], gates[1], gates[2], round_up(depth, LANES)
    for at in range(0, depth, LANES):
        written, above = load(v + at, depth - at), splat(0)
        if erases is not None:
            written -= _recall(before + at, key, size, wide) * keep
        written *= write
        for row in range(size):
            own = load(before + (row * wide + at), LANES)
            store(after + (row * wide + at), own * keep + above * shift + written * key[row], LANES)
            above = own


@Kernel
def memory_scan(
    team: Team,
    qk: Pointer,
    v: Pointer,
    gates: Pointer,
    states: Pointer,
    y: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    batch: int,
    time: int,
    heads: int,
    size: int,
    depth: int,
    erases: bool | None,
) -> None:
    """`states`, [batch, heads, size, depth], holds the initial states and receives the final ones."""
    wide, long = round_up(depth, LANES), round_up(size, LANES)
    query = scratch + team[0] * scratch_stride
    key, state = query + long, query + 2 * long
    for task in share(team, batch * heads):
        index, head, stored = task // heads, task % heads, states + task * size * depth
        gather_rows(stored, depth, state, wide, size, depth, 1.0)
        for row in range(index * time, (index + 1) * time):
            cell = row * heads + head
            gather_rows(qk + (row * heads + cell) * size, heads * size, query, long, 2, size, 1.0)
            _step(state, state, key, v + cell * depth, gates + 3 * cell, size, depth, erases)
            for at in range(0, depth, LANES):
                store(y + (cell * depth + at), _recall(state + at, query, size, wide), depth - at)
        for line in range(size):
            copy_scaled(state + line * wide, stored + line * depth, depth, 1.0)


@helper
def _step_backward(
    before: Pointer,
    d_state: Pointer,
    query: Pointer,
    d_pairs: Pointer,
    v: Pointer,
    d_y: Pointer,
    d_v: Pointer,
    gates: Pointer,
    d_gates: Pointer,
    size: int,
    depth: int,
    erases: bool | None,
) -> None:
    """The state after the step follows `before`. `d_pairs` takes an unsummed vector an entry of q and k."""
    keep, shift, write, wide = gates[0], gates[1], gates[2], round_up(depth, LANES)
    key, after = query + round_up(size, LANES), before + size * wide
    d_keep, d_shift, d_write = splat(0), splat(0), splat(0)
    clear(d_pairs, 2 * size * LANES)
    for at in range(0, depth, LANES):
        d_out, wanted, d_recalled = load(d_y + at, depth - at), load(v + at, depth - at), splat(0)
        for row in range(size):
            add_into(d_state + (row * wide + at), d_out * query[row], LANES)
            add_into(d_pairs + row * LANES, d_out * load(after + (row * wide + at), LANES), LANES)
        d_written = _recall(d_state + at, key, size, wide)
        if erases is not None:
            recalled = _recall(before + at, key, size, wide)
            wanted -= recalled * keep
            d_keep -= d_written * recalled * write
            d_recalled = d_written * (-keep * write)
        d_write += d_written * wanted
        store(d_v + at, d_written * write, depth - at)
        written, below = wanted * write, splat(0)
        for row in range(size - 1, -1, -1):
            g, own = load(d_state + (row * wide + at), LANES), load(before + (row * wide + at), LANES)
            add_into(d_pairs + (size + row) * LANES, g * written + own * d_recalled, LANES)
            d_keep += g * own
            d_shift += below * own
            store(
                d_state + (row * wide + at), flushed(g * keep + below * shift + d_recalled * key[row]), LANES
            )
            below = g
    d_gates[0], d_gates[1], d_gates[2] = total(d_keep), total(d_shift), total(d_write)


@Kernel
def memory_scan_backward(
    team: Team,
    qk: Pointer,
    v: Pointer,
    gates: Pointer,
    initial: Pointer,
    d_y: Pointer,
    d_states: Pointer,
    d_qk: Pointer,
    d_v: Pointer,
    d_gates: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    batch: int,
    time: int,
    heads: int,
    size: int,
    depth: int,
    erases: bool | None,
) -> None:
    """`d_states` holds the final states' gradient and receives the initial ones'."""
    wide, long = round_up(depth, LANES), round_up(size, LANES)
    area, query = size * wide, scratch + team[0] * scratch_stride
    key, d_pairs, d_state = query + long, query + 2 * long, query + 2 * long * (1 + LANES)
    recent, marks, segments = d_state + area, d_state + (2 + SEGMENT) * area, (time + SEGMENT - 1) // SEGMENT
    for task in share(team, batch * heads):
        first, head = task // heads * time, task % heads
        gather_rows(initial + task * size * depth, depth, marks, wide, size, depth, 1.0)
        gather_rows(d_states + task * size * depth, depth, d_state, wide, size, depth, 1.0)
        for token in range((segments - 1) * SEGMENT):
            cell, mark = (first + token) * heads + head, marks + (token // SEGMENT + 1) * area
            copy_scaled(qk + ((first + token + 1) * heads + cell) * size, key, size, 1.0)
            before = mark if token % SEGMENT else mark + -area
            _step(before, mark, key, v + cell * depth, gates + 3 * cell, size, depth, erases)
        for segment in range(segments - 1, -1, -1):
            start, count = first + segment * SEGMENT, min(SEGMENT, time - segment * SEGMENT)
            copy_scaled(marks + segment * area, recent, area, 1.0)
            for token in range(count):
                cell, before = (start + token) * heads + head, recent + token * area
                copy_scaled(qk + ((start + token + 1) * heads + cell) * size, key, size, 1.0)
                _step(before, before + area, key, v + cell * depth, gates + 3 * cell, size, depth, erases)
            for token in range(count - 1, -1, -1):
                cell = (start + token) * heads + head
                pair, at = ((start + token) * heads + cell) * size, cell * depth
                gather_rows(qk + pair, heads * size, query, long, 2, size, 1.0)
                before, gate, d_gate = recent + token * area, gates + 3 * cell, d_gates + 3 * cell
                _step_backward(
                    before,
                    d_state,
                    query,
                    d_pairs,
                    v + at,
                    d_y + at,
                    d_v + at,
                    gate,
                    d_gate,
                    size,
                    depth,
                    erases,
                )
                for line in range(size):
                    query[line] = total(load(d_pairs + line * LANES, LANES))
                    key[line] = total(load(d_pairs + (size + line) * LANES, LANES))
                copy_scaled(query, d_qk + pair, size, 1.0)
                copy_scaled(key, d_qk + (pair + heads * size), size, 1.0)
        for line in range(size):
            copy_scaled(d_state + line * wide, d_states + (task * size + line) * depth, depth, 1.0)


@Kernel
def gates_of_logits(
    team: Team, logits: Pointer, rule: Pointer, gates: Pointer, rows: int, heads: int, count: int
) -> None:
    """Each head's gates: the rule's first row, plus later rows weighted by the sigmoids of the logits."""
    for cell in share(team, rows * heads):
        mixed = load(rule, 3)
        for index in range(count):
            mixed += sigmoid(splat(logits[cell * count + index])) * load(rule + 3 * (index + 1), 3)
        store(gates + 3 * cell, mixed, 3)


@Kernel
def elu_plus_one(team: Team, x: Pointer, rows: int, width: int) -> None:
    for row in share(team, rows):
        for at in range(0, width, LANES):
            value = load(x + (row * width + at), width - at)
            store(x + (row * width + at), where_less(value, 0, exp(value), value + 1), width - at)


@Kernel
def divide_heads(
    team: Team, x: Pointer, divisors: Pointer, rows: int, heads: int, depth: int, eps: float
) -> None:
    for cell in share(team, rows * heads):
        copy_scaled(x + cell * depth, x + cell * depth, depth, 1 / (divisors[cell] + eps))
