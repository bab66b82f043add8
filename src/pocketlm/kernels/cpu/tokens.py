"""The two ends of the token loop: embedding a token, and choosing the next."""

from .kernel import Kernel, Team, helper, share
from .rows import add_into, copy_scaled, exponentiate, peak_score
from .target import LANES
from .vector import Pointer, load, splat, store, total, where_less


@Kernel
def embed(
    team: Team,
    tokens: Pointer,
    position: Pointer,
    table: Pointer,
    scales: Pointer,
    added: Pointer,
    out: Pointer,
    places: Pointer,
    rows: int,
    width: int,
) -> None:
    """Embed the tokens from `position[0]` on, and record each one's place."""
    for row in share(team, rows):
        place = position[0] + row
        places[row] = place
        copy_scaled(table + tokens[place] * width, out + row * width, width, scales[tokens[place]])
        if added is not None:
            for at in range(0, width, LANES):
                add_into(out + (row * width + at), load(added + (place * width + at), width - at), width - at)


@Kernel
def advance(team: Team, position: Pointer, x: Pointer, last: Pointer, rows: int, width: int) -> None:
    """Count the rows as seen, and copy out the last, which alone needs logits."""
    for _ in share(team, 1):
        position[0] += rows
        copy_scaled(x + (rows - 1) * width, last, width, 1.0)


@Kernel
def record_row(team: Team, position: Pointer, x: Pointer, rows: Pointer, width: int) -> None:
    """Count one row as seen, and keep it at its place."""
    for _ in share(team, 1):
        copy_scaled(x, rows + position[0] * width, width, 1.0)
        position[0] += 1


@helper
def _keep_likeliest(weights: Pointer, count: int, wanted: float, by_mass: bool) -> float:
    """Keep the fewest top weights that reach `wanted` in number or mass, and ties. Returns their mass.

    It bisects on the smallest weight kept, which takes a few dozen vector passes where a sort takes far more.
    """
    low, high = 1e-27, 2.0
    for _ in range(30):
        middle, reached = (low * high) ** 0.5, splat(0)
        for at in range(0, count, LANES):
            weight = load(weights + at, count - at)
            reached += where_less(weight, middle, 0, weight if by_mass else splat(1))
        low, high = (middle, high) if total(reached) >= wanted else (low, middle)
    mass = splat(0)
    for at in range(0, count, LANES):
        weight = load(weights + at, count - at)
        weight = where_less(weight, low, 0, weight)
        store(weights + at, weight, count - at)
        mass += weight
    return total(mass)


@helper
def _draw(weights: Pointer, count: int, mark: float) -> int:
    """The index at which the running sum passes `mark`."""
    start = 0
    for at in range(0, count, LANES):
        mass = total(load(weights + at, count - at))
        if mass > 0:
            start = at
            if mark < mass:
                break
            mark -= mass
    chosen = start
    for index in range(start, min(start + LANES, count)):
        if weights[index] > 0:
            chosen = index
            if mark < weights[index]:
                break
            mark -= weights[index]
    return chosen


@Kernel
def sample(
    team: Team,
    logits: Pointer,
    weights: Pointer,
    draws: Pointer,
    tokens: Pointer,
    position: Pointer,
    stop: Pointer,
    classes: int,
    temperature: float,
    top_k: int,
    top_p: float,
    end_token: int,
) -> None:
    """Write the next token at `position[0]`, using the uniform number in `draws` at that place."""
    for _ in share(team, 1):
        peak, token = peak_score(logits, classes), 0
        if temperature < 1e-6:
            while token < classes - 1 and logits[token] < peak:
                token += 1
        else:
            mass = exponentiate(logits, weights, classes, peak, 1 / temperature)
            if 0 < top_k < classes:
                mass = _keep_likeliest(weights, classes, float(top_k), False)
            if top_p < 1:
                mass = _keep_likeliest(weights, classes, float(top_p * mass), True)
            token = _draw(weights, classes, draws[position[0]] * mass)
        tokens[position[0]] = token
        stop[0] = token == end_token
