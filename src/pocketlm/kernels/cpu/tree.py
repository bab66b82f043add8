"""The chamber tree's storage, and insertion.

The root's children are the 16 chambers. Below each, cells split in two as they fill and their parents do
likewise, as in a B-tree, so the depth stays logarithmic whatever the order of the keys. A node keeps a row
for each fact about its children, so that one vector operation covers them all. It is all one float32 array.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from .kernel import helper, inline, round_up
from .rows import MASKED, add_into, clear, copy_scaled
from .sphere import Four, column, dot_four
from .target import LANES
from .vector import (
    Pointer,
    Vector,
    count_from,
    first_lane,
    lanes_above,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    where_less,
)

MAX_KEYS = 2**24  # float32 counts exactly up to here
MAX_DEPTH = 16
FAN, LEAF = 16, 32  # children of a node, and keys of a leaf
# A node's rows: each child's box and top bias; its number, negative for a leaf, and how full it is; and its
# summary, which weighs each key by e^bias.
LOW, HIGH, TOP, CHILD, FILL, MASS, KEY_SUM = (FAN * row for row in (0, 4, 8, 9, 10, 11, 12))
# Then a plane that lies above each child's biases: bias <= slope . key + level.
SLOPE, LEVEL, NODE_FLOATS = 16 * FAN, 20 * FAN, 21 * FAN
# A leaf's rows, after the keys' four. Equal keys share a column, and their values are summed in the first's.
BIAS, POSITION, COPIES, LEAF_FLOATS = (LEAF * row for row in (4, 5, 6, 7))
# At the array's start: three counts; whether any bias is not zero; and how far below the top bound the last
# search reached, to guide prefetching.
KEYS, NODES, LEAVES, BIASED, REACH = range(5)
INSERT_FLOATS = 2 * MAX_DEPTH + 4 * LEAF  # of scratch
Tree: TypeAlias = Any  # pointers to the counts, nodes, leaves, next equal keys, values and value sums; width


@inline
def offsets(capacity: int, wide: int) -> tuple[int, int, int, int, int, int]:
    """Where each part after the counts starts, and the end. Splits leave a cell 5/16 full or more."""
    leaves = 16 * (capacity // 160 + 2)
    nodes = leaves // 4 + 16
    following = 16 + nodes * NODE_FLOATS + leaves * LEAF_FLOATS
    values = following + 16 * (capacity // 16 + 1)
    sums = values + capacity * wide
    return 16, 16 + nodes * NODE_FLOATS, following, values, sums, sums + nodes * FAN * wide


@inline
def opened(memory: Pointer, capacity: int, size: int) -> Tree:
    wide = round_up(size, LANES)
    nodes, leaves, following, values, sums, _ = offsets(capacity, wide)
    return memory, memory + nodes, memory + leaves, memory + following, memory + values, memory + sums, wide


@inline
def leaf_at(tree: Tree, child: int) -> Pointer:
    return tree[2] + (-1 - child) * LEAF_FLOATS


@inline
def squared_gaps(cell: Pointer, at: int, point: Four) -> Vector:
    """From a point to the boxes of a node's children."""
    squares = splat(0)
    for axis in range(4):
        low, high = load(cell + (LOW + axis * FAN + at), LANES), load(cell + (HIGH + axis * FAN + at), LANES)
        gap = maximum(maximum(low - point[axis], point[axis] - high), 0)
        squares += gap * gap
    return squares


@inline
def squared_distances(leaf: Pointer, at: int, point: Four) -> Vector:
    squares = splat(0)
    for axis in range(4):
        gap = load(leaf + (axis * LEAF + at), LANES) - point[axis]
        squares += gap * gap
    return squares


@inline
def best_lane(line: Pointer) -> tuple[int, float]:
    """The place and value of the largest of FAN floats."""
    peaks = load(line, LANES)
    for at in range(LANES, FAN, LANES):
        peaks = maximum(peaks, load(line + at, LANES))
    peak, lower = largest(peaks), 0
    for at in range(0, FAN, LANES):
        lower |= lanes_above(peak, load(line + at, LANES)) << at
    return first_lane(~lower) % FAN, peak


@inline
def chamber_of(point: Four, roots: Pointer) -> int:
    chamber = 0
    for axis in range(4):
        chamber |= (dot_four(point, column(roots + 4 * axis, 1)) >= 0) << axis
    return chamber


@helper
def _empty(tree: Tree, node: int, lane: int) -> None:
    entry = tree[1] + (node * NODE_FLOATS + lane)
    for axis in range(4):
        entry[LOW + axis * FAN], entry[HIGH + axis * FAN], entry[KEY_SUM + axis * FAN] = 9, -9, 0
        entry[SLOPE + axis * FAN] = 0
    entry[TOP], entry[LEVEL], entry[CHILD], entry[FILL], entry[MASS] = MASKED, MASKED, 0, 0, 0
    clear(tree[5] + (node * FAN + lane) * tree[6], tree[6])


@helper
def _new_node(tree: Tree) -> int:
    node = int(tree[0][NODES])
    tree[0][NODES] += 1
    for lane in range(FAN):
        _empty(tree, node, lane)
    return node


@helper
def _new_leaf(tree: Tree) -> int:
    tree[0][LEAVES] += 1
    leaf = leaf_at(tree, -int(tree[0][LEAVES]))
    clear(leaf, LEAF_FLOATS)
    for at in range(0, LEAF, LANES):
        store(leaf + (BIAS + at), splat(MASKED), LANES)
    return -int(tree[0][LEAVES])


@inline
def _widen(entry: Pointer, low: Four, high: Four, bias: float) -> None:
    for axis in range(4):
        entry[LOW + axis * FAN] = min(entry[LOW + axis * FAN], low[axis])
        entry[HIGH + axis * FAN] = max(entry[HIGH + axis * FAN], high[axis])
    entry[TOP] = max(entry[TOP], bias)


@inline
def _lift_over(entry: Pointer, key: Four, bias: float) -> None:
    entry[LEVEL] = max(entry[LEVEL], bias - dot_four(column(entry + SLOPE, FAN), key))


@helper
def _fit_leaf(entry: Pointer, leaf: Pointer, fill: int, left: Pointer) -> None:
    """Least squares, one axis at a time. Any slope gives a true bound, so a rough one will do."""
    copy_scaled(leaf + BIAS, left, fill, 1.0)
    for turn in range(16):
        row, mean, along, spread = leaf + turn % 4 * LEAF, 0.0, 0.0, 1e-10
        for item in range(fill):
            mean += row[item] / fill
        for item in range(fill):
            along, spread = along + (row[item] - mean) * left[item], spread + (row[item] - mean) ** 2
        entry[SLOPE + turn % 4 * FAN] += along / spread
        for item in range(fill):
            left[item] -= along / spread * (row[item] - mean)
    for item in range(fill):
        _lift_over(entry, column(leaf + item, LEAF), leaf[BIAS + item])


@helper
def _fit_node(entry: Pointer, cell: Pointer, fill: int) -> None:
    """The children's mean slope, lifted over each one's plane at the worst corner of its box."""
    for row in range(0, 4 * FAN, FAN):
        entry[SLOPE + row] = total(load(cell + (SLOPE + row), fill)) / min(fill, LANES)
    for item in range(fill):
        level = cell[LEVEL + item]
        for row in range(item, 4 * FAN, FAN):
            tilt = cell[SLOPE + row] - entry[SLOPE + row - item]
            level += max(tilt * cell[LOW + row], tilt * cell[HIGH + row])
        entry[LEVEL] = max(entry[LEVEL], level)


@inline
def _summarise(
    tree: Tree, node: int, lane: int, mass: float, keys: Four, values: Pointer, scale: float
) -> None:
    """Add sums, times a scale, to a child's summary. A tree without values keeps none."""
    entry, wide = tree[1] + (node * NODE_FLOATS + lane), tree[6]
    if wide:
        entry[MASS] += mass * scale
        for axis in range(4):
            entry[KEY_SUM + axis * FAN] += mass * keys[axis] * scale
        for at in range(0, wide, LANES):
            add_into(tree[5] + ((node * FAN + lane) * wide + at), load(values + at, LANES) * scale, LANES)


@helper
def _describe(tree: Tree, node: int, lane: int, child: int, fill: int, work: Pointer) -> None:
    """Make a node's entry say what the child now holds."""
    entry, wide, one = tree[1] + (node * NODE_FLOATS + lane), tree[6], np.float32(1)
    _empty(tree, node, lane)
    entry[CHILD], entry[FILL] = child, fill
    if not tree[0][BIASED]:
        entry[LEVEL] = 0
    elif child < 0:
        _fit_leaf(entry, leaf_at(tree, child), fill, work)
    else:
        _fit_node(entry, tree[1] + child * NODE_FLOATS, fill)
    for part in range(fill):
        if child < 0:
            item = leaf_at(tree, child) + part
            key, values = column(item, LEAF), tree[4] + int(item[POSITION]) * wide
            _widen(entry, key, key, item[BIAS])
            _summarise(tree, node, lane, item[COPIES], key, values, math.exp(item[BIAS]) if wide else one)
        else:
            item, values = tree[1] + (child * NODE_FLOATS + part), tree[5] + (child * FAN + part) * wide
            _widen(entry, column(item + LOW, FAN), column(item + HIGH, FAN), item[TOP])
            mass = max(item[MASS], np.float32(1e-30))
            a, b, c, d = column(item + KEY_SUM, FAN)
            _summarise(tree, node, lane, item[MASS], (a / mass, b / mass, c / mass, d / mass), values, one)


@helper
def _choose_cut(lows: Pointer, highs: Pointer, width: int, work: Pointer) -> int:
    """Cut a full cell across a long side, near the middle, where the halves overlap least.

    Returns how many items stay, and leaves each item's rank at the start of `work`.
    """
    ranks, order, reach = work + LEAF, work + 2 * LEAF, work + 3 * LEAF
    best, chosen = -np.inf, width // 2
    for axis in range(4):
        low, high = lows + axis * width, highs + axis * width
        for at in range(0, width, LANES):
            store(reach + at, load(low + at, LANES) + load(high + at, LANES), LANES)
        for at in range(0, width, LANES):
            ours, rank = load(reach + at, LANES), splat(0)
            for other in range(width):
                before, after = where_less(reach[other], ours, 1, 0), where_less(ours, reach[other], 1, 0)
                rank += where_less(other, count_from(at), 1 - after, before)
            store(ranks + at, rank, LANES)
        for item in range(width):
            order[int(ranks[item])] = item
        top = bottom = high[int(order[0])]
        for rank in range(width):
            top, bottom = max(top, high[int(order[rank])]), min(bottom, low[rank])
            reach[rank] = top
        extent, floor = top - bottom, top
        for cut in range(width - 1, 5 * width // 16 - 1, -1):
            floor = min(floor, low[int(order[cut])])
            merit = extent * (1 - abs(cut - width // 2) / width) - 2 * (reach[cut - 1] - floor)
            if cut <= 11 * width // 16 and merit > best:
                best, chosen = merit, cut
                copy_scaled(ranks, work, width, 1.0)
    return chosen


@helper
def _split(tree: Tree, child: int, work: Pointer) -> tuple[int, int]:
    """Move part of a full cell to a new one. Returns that, and how many items stayed."""
    wide, is_leaf = tree[6], child < 0
    sibling, width = (_new_leaf(tree), LEAF) if is_leaf else (_new_node(tree), FAN)
    old = leaf_at(tree, child) if is_leaf else tree[1] + child * NODE_FLOATS
    new = leaf_at(tree, sibling) if is_leaf else tree[1] + sibling * NODE_FLOATS
    staying = _choose_cut(old, old + (0 if is_leaf else HIGH), width, work)
    kept = moved = 0
    for lane in range(width):
        stays = work[lane] < staying
        target, owner, place = (old, child, kept) if stays else (new, sibling, moved)
        kept, moved = kept + stays, moved + (not stays)
        for row in range(0, LEAF_FLOATS if is_leaf else NODE_FLOATS, width):
            target[row + place] = old[row + lane]
        if not is_leaf:
            copy_scaled(
                tree[5] + (child * FAN + lane) * wide, tree[5] + (owner * FAN + place) * wide, wide, 1.0
            )
    for lane in range(staying, width):
        if is_leaf:
            old[BIAS + lane] = MASKED
        else:
            _empty(tree, child, lane)
    return sibling, staying


@inline
def nearest_child(cell: Pointer, key: Four, line: Pointer) -> int:
    """The box that has to grow least; of several that hold the key, the one with the nearest middle."""
    for at in range(0, FAN, LANES):
        off_centre = splat(0)
        for axis in range(4):
            sides = load(cell + (LOW + axis * FAN + at), LANES) + load(cell + (HIGH + axis * FAN + at), LANES)
            off_centre += (sides - 2 * key[axis]) * (sides - 2 * key[axis])
        store(line + at, off_centre * -1e-8 - squared_gaps(cell, at, key), LANES)
    return best_lane(line)[0]


@inline
def _equal_key(leaf: Pointer, key: Four, bias: float) -> int:
    for at in range(0, LEAF, LANES):
        close = lanes_above(1e-30, squared_distances(leaf, at, key))
        other = load(leaf + (BIAS + at), LANES)
        equal = close & ~(lanes_above(other, bias) | lanes_above(bias, other))
        if equal:
            return at + first_lane(equal)
    return -1


@helper
def _split_upwards(tree: Tree, path: Pointer, depth: int, work: Pointer) -> None:
    """`path` holds each level's node * FAN + lane, down to a leaf that has just filled."""
    nodes = tree[1]
    while True:
        node, lane = divmod(int(path[depth]), FAN)
        child = int(nodes[node * NODE_FLOATS + CHILD + lane])
        sibling, staying = _split(tree, child, work)
        above, above_lane = divmod(int(path[max(depth - 1, 0)]), FAN)
        fill = nodes + (above * NODE_FLOATS + FILL + above_lane)
        if depth == 0:  # a chamber stays one child of the root, and grows a level
            node, lane = _new_node(tree), 0
            nodes[CHILD + above_lane], fill[0] = node, 1
        _describe(tree, node, lane, child, staying, work)
        _describe(tree, node, int(fill[0]), sibling, (LEAF if child < 0 else FAN) - staying, work)
        fill[0] += 1
        if fill[0] < FAN:
            return
        depth -= 1


@helper
def insert(tree: Tree, key: Four, bias: float, roots: Pointer, work: Pointer) -> None:
    """Add the next key, whose value is already in its row. A count of zero keys starts the tree anew."""
    counts, nodes, _, following, values, _, wide = tree
    position = int(counts[KEYS])
    if position == 0:
        counts[NODES] = counts[LEAVES] = counts[BIASED] = 0
        _new_node(tree)
        for lane in range(FAN):
            nodes[CHILD + lane] = _new_leaf(tree)
    counts[KEYS] += 1
    counts[BIASED] = max(counts[BIASED], abs(bias))
    path, work, value = work, work + MAX_DEPTH, values + position * wide
    node, lane, depth, weight = 0, chamber_of(key, roots), 0, math.exp(bias)
    while True:
        entry, path[depth] = nodes + (node * NODE_FLOATS + lane), node * FAN + lane
        child = int(entry[CHILD])
        _widen(entry, key, key, bias)
        _lift_over(entry, key, bias)
        _summarise(tree, node, lane, np.float32(1), key, value, weight)
        if child < 0:
            break
        node, lane, depth = child, nearest_child(nodes + child * NODE_FLOATS, key, work), depth + 1
    leaf = leaf_at(tree, child)
    equal = _equal_key(leaf, key, bias)
    if equal >= 0:
        first = int(leaf[POSITION + equal])
        following[position], following[first] = following[first], position
        leaf[COPIES + equal] += 1
        for at in range(0, wide, LANES):
            add_into(values + (first * wide + at), load(value + at, LANES), LANES)
        return
    item = leaf + int(entry[FILL])
    for axis in range(4):
        item[axis * LEAF] = key[axis]
    item[BIAS], item[POSITION], item[COPIES], following[position] = bias, position, 1, -1
    entry[FILL] += 1
    if entry[FILL] == LEAF:
        _split_upwards(tree, path, depth, work)
