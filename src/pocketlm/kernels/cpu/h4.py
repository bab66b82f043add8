"""Dense attention over the points of `sphere`. A score is four multiply-adds, so none is ever stored.

Values start at `8 * heads` in a row of `qkv`. Key j is visible to query t if j <= t < end[j].
"""

from .attention import BLOCK, first_visible, transpose, visible
from .kernel import Kernel, Team, helper, inline, padded, round_up, share
from .matmul import PANEL, multiply
from .rows import MASKED, add_into, clear, copy_scaled, gather_rows
from .sphere import BIAS, KEY, ROWS, Four, column, dot_four, load_four, plus_scaled, scaled
from .target import LANES
from .vector import Pointer, Vector, count_from, exp, largest, load, maximum, splat, store, total, where_less


def pitch_for(time: int) -> int:
    """Floats in a row of points. The extra vector keeps the rows out of each other's cache sets."""
    return padded(time, BLOCK) + LANES


def scratch_size(time: int, size: int) -> int:
    """Floats that one thread needs."""
    return (3 * padded(size, PANEL) + 2 * BLOCK) * pitch_for(time) + BLOCK * padded(size, PANEL)


@inline
def _scores(points: Pointer, pitch: int, query: Four, token: int, key: int, ends: Pointer) -> Vector:
    keys = load_four(points + (KEY * pitch + key), pitch, LANES)
    scores = load(points + (BIAS * pitch + key), LANES) + dot_four(keys, query)
    if ends is None:
        return where_less(token, count_from(key), MASKED, scores)
    return visible(scores, ends, key, token)


@helper
def weigh(
    points: Pointer,
    pitch: int,
    temperature: float,
    token: int,
    low: int,
    span: int,
    ends: Pointer,
    line: Pointer,
) -> tuple[float, float]:
    """A token's weights for `span` keys from `low` on. Returns its top score, and one over their sum."""
    query, peaks, masses = scaled(column(points + token, pitch), temperature), splat(MASKED), splat(0)
    for at in range(0, span, LANES):
        score = _scores(points, pitch, query, token, low + at, ends)
        store(line + at, score, LANES)
        peaks = maximum(peaks, score)
    peak = largest(peaks)
    for at in range(0, span, LANES):
        weight = exp(load(line + at, LANES) - peak)
        store(line + at, weight, LANES)
        masses += weight
    return peak, 1 / total(masses)


@Kernel
def attend(
    team: Team,
    qkv: Pointer,
    all_points: Pointer,
    temperatures: Pointer,
    end: Pointer,
    softmax_terms: Pointer,
    out: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    batch: int,
    time: int,
    heads: int,
    size: int,
    pitch: int,
) -> None:
    """`softmax_terms` is [batch, heads, time, 2], for what `weigh` returns."""
    stride, wide, weights = heads * (8 + size), round_up(size, LANES), scratch + team[0] * scratch_stride
    mixed = weights + BLOCK * pitch
    values = mixed + BLOCK * wide
    for task in share(team, batch * heads):
        index, head = task // heads, task % heads
        points = all_points + task * ROWS * pitch
        ends = end + index * time
        terms = softmax_terms + 2 * task * time
        gather_rows(
            qkv + (index * time * stride + 8 * heads + head * size), stride, values, wide, time, size, 1.0
        )
        low = 0
        for first in range(0, time, BLOCK):
            rows, low = min(BLOCK, time - first), first_visible(ends, low, first)
            span = first + rows - low
            for token in range(first, first + rows):
                line = weights + (token - first) * pitch
                terms[2 * token], terms[2 * token + 1] = weigh(
                    points, pitch, temperatures[head], token, low, span, ends, line
                )
            multiply(
                weights,
                (pitch, 1),
                values + low * wide,
                (PANEL, wide),
                mixed,
                wide,
                (rows, size, span),
                False,
            )
            for token in range(first, first + rows):
                target = out + ((index * time + token) * heads + head) * size
                copy_scaled(mixed + (token - first) * wide, target, size, terms[2 * token + 1])


@inline
def _spread_gradient(
    points: Pointer,
    d_points: Pointer,
    pitch: int,
    query: Four,
    line: Pointer,
    d_line: Pointer,
    mean: float,
    span: int,
) -> Four:
    """Add one token's gradient to its keys and their biases, and return that of its scaled query."""
    d_query = (splat(0), splat(0), splat(0), splat(0))
    for at in range(0, span, LANES):
        d_score = load(line + at, LANES) * (load(d_line + at, span - at) - mean)
        d_query = plus_scaled(d_query, load_four(points + (KEY * pitch + at), pitch, LANES), d_score)
        for axis in range(4):
            add_into(d_points + ((KEY + axis) * pitch + at), d_score * query[axis], LANES)
        add_into(d_points + (BIAS * pitch + at), d_score, LANES)
    return total(d_query[0]), total(d_query[1]), total(d_query[2]), total(d_query[3])


@Kernel
def attend_backward(
    team: Team,
    qkv: Pointer,
    all_points: Pointer,
    temperatures: Pointer,
    end: Pointer,
    softmax_terms: Pointer,
    d_out: Pointer,
    d_qkv: Pointer,
    all_d_points: Pointer,
    d_temperatures: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    batch: int,
    time: int,
    heads: int,
    size: int,
    pitch: int,
) -> None:
    """Writes the values' part of `d_qkv`; adds to `all_d_points`, and to `d_temperatures` [batch, heads]."""
    stride, wide, weights = heads * (8 + size), round_up(size, LANES), scratch + team[0] * scratch_stride
    d_weights, d_mixed = weights + BLOCK * pitch, weights + 2 * BLOCK * pitch
    d_values, value_panels = d_mixed + pitch * wide, d_mixed + 2 * pitch * wide
    for task in share(team, batch * heads):
        index, head = task // heads, task % heads
        points, d_points = all_points + task * ROWS * pitch, all_d_points + task * ROWS * pitch
        start, ends = index * time * stride + 8 * heads + head * size, end + index * time
        gather_rows(qkv + start, stride, d_values, wide, time, size, 1.0)
        transpose(d_values, wide, value_panels, time, size)
        clear(d_values, time * wide)
        gather_rows(
            d_out + (index * time * heads + head) * size, heads * size, d_mixed, wide, time, size, 1.0
        )
        low, temperature, terms = 0, temperatures[head], softmax_terms + 2 * task * time
        for first in range(0, time, BLOCK):
            rows, low = min(BLOCK, time - first), first_visible(ends, low, first)
            span, d_block, panels = first + rows - low, d_mixed + first * wide, value_panels + low * size
            multiply(
                d_block, (wide, 1), panels, (size * PANEL, PANEL), d_weights, pitch, (rows, span, size), False
            )
            for token in range(first, first + rows):
                line, d_line = weights + (token - first) * pitch, d_weights + (token - first) * pitch
                direction, means = column(points + token, pitch), splat(0)
                query = scaled(direction, temperature)
                for at in range(0, span, LANES):
                    score = _scores(points, pitch, query, token, low + at, ends)
                    weight = exp(score - terms[2 * token]) * terms[2 * token + 1]
                    store(line + at, weight, LANES)
                    means += weight * load(d_line + at, span - at)
                d_query = _spread_gradient(
                    points + low, d_points + low, pitch, query, line, d_line, total(means), span
                )
                d_temperatures[task] += dot_four(d_query, direction)
                for axis in range(4):
                    d_points[axis * pitch + token] = d_query[axis] * temperature
            multiply(
                weights,
                (1, pitch),
                d_block,
                (PANEL, wide),
                d_values + low * wide,
                wide,
                (span, size, rows),
                True,
            )
        for token in range(time):
            copy_scaled(d_values + token * wide, d_qkv + (start + token * stride), size, 1.0)


@Kernel
def attend_cached(
    team: Team,
    qkv: Pointer,
    all_points: Pointer,
    temperatures: Pointer,
    all_values: Pointer,
    position: Pointer,
    out: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    rows: int,
    heads: int,
    size: int,
    pitch: int,
    dense_length: int,
) -> None:
    """Attend for the rows within the first `dense_length` tokens, whose values `all_values` holds."""
    seen, wide, inverse_masses = position[0], round_up(size, LANES), scratch + team[0] * scratch_stride
    weights, dense_rows = inverse_masses + BLOCK, min(rows, dense_length - seen)
    for head in share(team, heads):
        points, values = all_points + head * ROWS * pitch, all_values + head * dense_length * wide
        gather_rows(
            qkv + (8 * heads + head * size),
            heads * (8 + size),
            values + seen * wide,
            wide,
            dense_rows,
            size,
            1.0,
        )
        for first in range(0, dense_rows, BLOCK):
            block, target = min(BLOCK, dense_rows - first), out + (first * heads + head) * size
            span = seen + first + block
            line = round_up(span, BLOCK) + LANES
            for row in range(block):
                token = seen + first + row
                _, inverse_masses[row] = weigh(
                    points, pitch, temperatures[head], token, 0, span, None, weights + row * line
                )
            multiply(
                weights, (line, 1), values, (PANEL, wide), target, heads * size, (block, size, span), False
            )
            for row in range(block):
                copy_scaled(
                    target + row * heads * size, target + row * heads * size, size, inverse_masses[row]
                )
