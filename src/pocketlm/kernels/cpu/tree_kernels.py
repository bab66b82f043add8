"""The chamber tree at work: for its Python class, and as the runtime's H4 attention."""

from .kernel import Kernel, Team, inline, round_up, share
from .rows import copy_scaled, gather_rows
from .sphere import BIAS, KEY, ROWS, column
from .tree import FAN, KEYS, Tree, insert, opened
from .tree_search import NOTHING, attend, search
from .vector import Pointer


@inline
def _list_found(
    tree: Tree, work: Pointer, count: int, temperature: float, positions: Pointer, scores: Pointer
) -> None:
    """Equal keys were found as one, and are listed one by one."""
    rank, position, found = -1, -1, work + round_up(count, FAN)
    for place in range(count):
        if position < 0:
            rank += 1
            if work[rank] <= NOTHING * 0.5:
                return
            position = int(found[rank])
        positions[place], scores[place] = position, work[rank] + temperature
        position = int(tree[3][position])


@Kernel
def walk(
    team: Team,
    memory: Pointer,
    roots: Pointer,
    keys: Pointer,
    biases: Pointer,
    values: Pointer,
    queries: Pointer,
    positions: Pointer,
    scores: Pointer,
    mixed: Pointer,
    scored: Pointer,
    work: Pointer,
    capacity: int,
    size: int,
    rows: int,
    count: int,
    temperature: float,
    inserting: bool,
    listing: bool,
    far_field: bool,
) -> None:
    """For each row, insert its key and then answer its query, as far as each is asked for."""
    tree = opened(memory, capacity, size)
    wide = tree[6]
    for row in range(rows):
        if inserting:
            gather_rows(values + row * size, size, tree[4] + int(memory[KEYS]) * wide, wide, 1, size, 1.0)
            insert(tree, column(keys + 4 * row, 1), biases[row], roots, work)
        if listing:
            scored[row] = search(tree, column(queries + 4 * row, 1), temperature, count, roots, work)
            _list_found(tree, work, count, temperature, positions + row * count, scores + row * count)
        if mixed is not None:
            attend(
                tree,
                column(queries + 4 * row, 1),
                temperature,
                count,
                far_field,
                roots,
                work,
                mixed + row * wide,
            )


@Kernel
def attend_by_tree(
    team: Team,
    qkv: Pointer,
    all_points: Pointer,
    temperatures: Pointer,
    roots: Pointer,
    trees: Pointer,
    position: Pointer,
    out: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    rows: int,
    heads: int,
    size: int,
    pitch: int,
    dense_length: int,
    tree_floats: int,
    capacity: int,
    count: int,
    far_field: bool,
) -> None:
    """Takes over from `h4.attend_cached` at `dense_length`, and only then inserts the keys so far."""
    seen, mixed = position[0], scratch + team[0] * scratch_stride
    work = mixed + round_up(size, FAN)
    for head in share(team, heads):
        tree, points = opened(trees + head * tree_floats, capacity, size), all_points + head * ROWS * pitch
        values, wide = qkv + (8 * heads + head * size), tree[6]
        gather_rows(values, heads * (8 + size), tree[4] + seen * wide, wide, rows, size, 1.0)
        if seen == 0:
            tree[0][KEYS] = 0
        for token in range(max(seen, dense_length), seen + rows):
            for key in range(int(tree[0][KEYS]), token + 1):
                insert(
                    tree, column(points + (KEY * pitch + key), pitch), points[BIAS * pitch + key], roots, work
                )
            query = column(points + token, pitch)
            attend(tree, query, temperatures[head], count, far_field, roots, work, mixed)
            copy_scaled(mixed, out + ((token - seen) * heads + head) * size, size, 1.0)
