"""Questions to a chamber tree: the exact best keys, and attention with the far field.

For unit vectors, temperature * (q.k - 1) is -temperature / 2 times the squared distance. Scores take that
form, plus the bias, so the distance to a cell's box and the cell's top bias bound all of its keys.
"""

from typing import Any

import numpy as np

from .kernel import helper, inline, padded, round_up
from .rows import MASKED, add_into, clear, copy_scaled
from .sphere import Four, dot_four, load_four, plus_scaled, scaled
from .target import LANES
from .tree import (
    BIAS,
    BIASED,
    CHILD,
    COPIES,
    FAN,
    FILL,
    INSERT_FLOATS,
    KEY_SUM,
    LEAF,
    LEAVES,
    LEVEL,
    MASS,
    MAX_DEPTH,
    NODE_FLOATS,
    POSITION,
    REACH,
    SLOPE,
    TOP,
    Tree,
    best_lane,
    chamber_of,
    leaf_at,
    nearest_child,
    squared_distances,
    squared_gaps,
)
from .vector import (
    Pointer,
    Vector,
    count_from,
    exp,
    first_lane,
    lanes_above,
    load,
    maximum,
    minimum,
    prefetch,
    shifted_in,
    splat,
    sqrt,
    store,
    total,
    where_less,
)

NOTHING = -1e29  # above an empty place's score, and below any key's
NEGLIGIBLE = 0.01  # of the total weight: if no key can have more, none is worth finding
TOLERANCE = 0.01  # of the total weight: a summary that could be further off is opened
_CACHED_LEAVES = 4096  # so few stay in cache, and need no prefetching
_STACK = MAX_DEPTH * FAN


def scratch_size(count: int) -> int:
    """Floats for `insert`, or for a search for `count` keys."""
    return max(INSERT_FLOATS, 2 * padded(count, FAN) + 2 * _STACK + 2 * LEAF)


@inline
def _keep(best: Pointer, found: Pointer, count: int, score: float, position: float) -> None:
    """Put a key in its place in the sorted lists, with no branch that depends on where that is."""
    above, above_found = splat(-MASKED), splat(0)
    for at in range(0, count, LANES):
        scores, positions = load(best + at, LANES), load(found + at, LANES)
        higher, higher_found = shifted_in(above, scores), shifted_in(above_found, positions)
        store(best + at, maximum(scores, minimum(higher, score)), LANES)
        store(
            found + at,
            where_less(scores, score, where_less(higher, score, higher_found, position), positions),
            LANES,
        )
        above, above_found = scores, positions


@inline
def _bounds(tree: Tree, cell: Pointer, at: int, query: Four, slope: float) -> Vector:
    """No key below each child scores more.

    Near the best keys the bias rises as fast as the product falls, so its top is far too generous. With its
    plane instead, the score is that of a query tilted by the plane's slope.
    """
    flat = squared_gaps(cell, at, query) * slope + load(cell + (TOP + at), LANES)
    if not tree[0][BIASED]:
        return flat
    tilted = plus_scaled(load_four(cell + (SLOPE + at), FAN, LANES), query, slope * np.float32(-2))
    length = sqrt(dot_four(tilted, tilted) + 1e-20)
    # The factor is a little over one, to cover rounding.
    product = length * (1.000_002 - 0.5 * squared_gaps(cell, at, scaled(tilted, 1 / length)))
    return minimum(flat, product + slope * np.float32(1.999_998) + load(cell + (LEVEL + at), LANES))


@inline
def _bound_children(tree: Tree, cell: Pointer, query: Four, slope: float, line: Pointer) -> None:
    for at in range(0, FAN, LANES):
        store(line + at, _bounds(tree, cell, at, query, slope), LANES)


@inline
def _fetch_around(tree: Tree, query: Four, slope: float, floor: float, queue: Pointer, line: Pointer) -> None:
    """Prefetch the cells above a floor, level by level, so that a large tree waits once for each level."""
    queue[0], first, last = 0, 0, 1
    while first < last:
        cell = tree[1] + int(queue[first]) * NODE_FLOATS
        first += 1
        _bound_children(tree, cell, query, slope, line)
        for at in range(0, FAN, LANES):
            lanes = lanes_above(load(line + at, LANES), floor)
            while lanes and last < LEAF:
                child = int(cell[CHILD + at + first_lane(lanes)])
                lanes &= lanes - 1
                start = leaf_at(tree, child) if child < 0 else tree[1] + child * NODE_FLOATS
                for part in range(0, COPIES, 16):
                    prefetch(start + part)
                queue[last], last = child, last + (child > 0)


@inline
def _score_leaf(leaf: Pointer, query: Four, slope: float, best: Pointer, count: int, scores: Pointer) -> None:
    lanes = 0
    for at in range(0, LEAF, LANES):
        score = squared_distances(leaf, at, query) * slope + load(leaf + (BIAS + at), LANES)
        store(scores + at, score, LANES)
        lanes |= lanes_above(score, best[count - 1]) << at
    while lanes:
        lane = first_lane(lanes)
        _keep(best, best + round_up(count, FAN), count, scores[lane], leaf[POSITION + lane])
        lanes &= lanes - 1


@helper
def search(tree: Tree, query: Four, temperature: float, count: int, roots: Pointer, work: Pointer) -> int:
    """Find the best `count` distinct keys, depth first and best bound first. Returns how many were scored.

    `work` receives their scores, best first, and from `count` rounded up to FAN their positions.
    """
    counts, nodes, best, slope = tree[0], tree[1], work, np.float32(-0.5) * temperature
    bounds = work + 2 * round_up(count, FAN)
    scores, path = bounds + _STACK, bounds + (_STACK + LEAF)
    for at in range(0, count, LANES):
        store(best + at, splat(NOTHING), LANES)
    _bound_children(tree, nodes, query, slope, bounds)
    top = best_lane(bounds)[1]
    if counts[LEAVES] > _CACHED_LEAVES:
        _fetch_around(tree, query, slope, top - np.float32(1.1) * counts[REACH], scores, bounds + FAN)
    # Boxes overlap, so the way down to the first leaf is the one that the query would take as a key.
    depth, lane, scored, floor, path[0] = 0, chamber_of(query, roots), 0, best[0], 0
    while True:
        cell, line = nodes + int(path[depth]) * NODE_FLOATS, bounds + depth * FAN
        child = int(cell[CHILD + lane])
        for at in range(0, FAN, LANES):
            away = count_from(at) - lane
            store(line + at, where_less(away * away, 0.5, MASKED, load(line + at, LANES)), LANES)
        if child > 0:
            depth += 1
            path[depth], cell, line = child, nodes + child * NODE_FLOATS, line + FAN
            _bound_children(tree, cell, query, slope, line)
            if not scored:
                lane = nearest_child(cell, query, scores)
                continue
        else:
            scored += int(cell[FILL + lane])
            _score_leaf(leaf_at(tree, child), query, slope, best, count, scores)
            floor = best[count - 1]
        while True:
            lane, bound = best_lane(bounds + depth * FAN)
            if bound > floor:
                break
            depth -= 1
            if depth < 0:
                counts[REACH] = min(top - floor, temperature)
                return scored


@inline
def _add_rows(out: Pointer, rows: Pointer, chosen: Pointer, weights: Pointer, count: int, wide: int) -> None:
    """out += the weighted sum of the `chosen` rows, or of the first ones if that is None."""
    for at in range(0, wide, LANES):
        part = splat(0)
        for item in range(count):
            part += (
                load(rows + ((item if chosen is None else int(chosen[item])) * wide + at), LANES)
                * weights[item]
            )
        add_into(out + at, part, LANES)


@inline
def _add_leaf(
    tree: Tree, leaf: Pointer, fill: int, query: Four, slope: float, cut: Four, out: Pointer, line: Pointer
) -> float:
    peak, lowest = cut
    masses = splat(0)
    for at in range(0, LEAF, LANES):
        score = squared_distances(leaf, at, query) * slope + load(leaf + (BIAS + at), LANES)
        weight = where_less(score, lowest, 0, exp(score - peak))
        store(line + at, weight, LANES)
        masses += weight * load(leaf + (COPIES + at), LANES)
    _add_rows(out, tree[4], leaf + POSITION, line, fill, tree[6])
    return total(masses)


@inline
def _centroids(cell: Pointer, at: int) -> tuple[Vector, Four]:
    held = load(cell + (MASS + at), LANES)
    return held, scaled(load_four(cell + (KEY_SUM + at), FAN, LANES), 1 / maximum(held, 1e-30))


@inline
def _diffuse_peak(tree: Tree, query: Four, temperature: float, line: Pointer) -> Any:
    """A bound on all scores if even that is a negligible part of the total weight, and otherwise NOTHING."""
    _bound_children(tree, tree[1], query, np.float32(-0.5) * temperature, line)
    peak, least = best_lane(line)[1], np.float32(0)
    for at in range(0, FAN, LANES):
        held, centre = _centroids(tree[1], at)
        least += total(held * exp((dot_four(centre, query) - 1) * temperature - peak))
    return peak if least * NEGLIGIBLE > 1 else np.float32(NOTHING)


@helper
def attend(
    tree: Tree,
    query: Four,
    temperature: float,
    count: int,
    far_field: bool,
    roots: Pointer,
    work: Pointer,
    out: Pointer,
) -> None:
    """The softmax-weighted value.

    Cells that may hold one of the best keys are opened, and so are those too wide or too heavy for their
    summary. Each of the rest counts as one key at its centroid, which weighs no more than its keys do.
    """
    wide, slope = tree[6], np.float32(-0.5) * temperature
    peak, floor = _diffuse_peak(tree, query, temperature, work), np.float32(np.inf)
    if peak <= np.float32(NOTHING) or not far_field:
        search(tree, query, temperature, count, roots, work)
        # The same score may round another way below.
        peak, floor = work[0], work[count - 1] - np.float32(1e-6) * abs(work[count - 1])
    waiting = work + 2 * round_up(count, FAN)
    guesses, line, estimates = waiting + _STACK, waiting + 2 * _STACK, waiting + (2 * _STACK + LEAF)
    cut = (peak, np.float32(NOTHING) if far_field else floor)
    tolerance = np.float32(TOLERANCE if far_field else np.inf)
    clear(out, wide)
    # `least` grows towards the total weight as cells are opened.
    mass, least, depth, waiting[0], guesses[0] = np.float32(0), np.float32(1), 1, 0, 0
    while depth:
        depth -= 1
        node, opening = int(waiting[depth]), 0
        cell = tree[1] + node * NODE_FLOATS
        least -= guesses[depth]
        for at in range(0, FAN, LANES):
            held, centre = _centroids(cell, at)
            weight = exp((dot_four(centre, query) - 1) * temperature - peak)
            store(estimates + at, weight * held, LANES)
            least += total(weight * held)
            nearest = squared_gaps(cell, at, query) * slope
            blur = minimum((1 - dot_four(centre, centre)) * (temperature * (temperature + 4) / 6), 1)
            need = where_less(
                _bounds(tree, cell, at, query, slope), floor, held * exp(nearest - peak) * blur, np.inf
            )
            limit = min(tolerance * least, np.float32(3e38))
            opening |= lanes_above(need, limit) << at
            weight = where_less(limit, need, 0, weight * far_field)
            store(line + at, weight, LANES)
            mass += total(weight * held)
        _add_rows(out, tree[5] + node * FAN * wide, None, line, FAN, wide)
        while opening:
            lane = first_lane(opening)
            opening &= opening - 1
            child, fill = int(cell[CHILD + lane]), int(cell[FILL + lane])
            if child > 0:
                waiting[depth], guesses[depth], depth = child, estimates[lane], depth + 1
            else:
                exact = _add_leaf(tree, leaf_at(tree, child), fill, query, slope, cut, out, line)
                mass, least = mass + exact, least + exact - estimates[lane]
    copy_scaled(out, out, wide, 1 / mass)
