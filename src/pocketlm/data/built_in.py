"""Texts that need no file."""

from ..errors import PocketError

BUILT_IN = "builtin:"
_PHRASES = (
    "a sphere has no edges and no faces ",
    "every vertex meets twelve neighbours ",
    "two mirrors compose to a rotation ",
    "the golden ratio squares to more ",
    "five tetrahedra ring every ridge ",
    "a lattice repeats without any end ",
    "parallel lines never meet on the plane ",
    "each chamber lies between mirrors ",
)


def fibonacci_text() -> str:
    """Phrases in an order that Fibonacci numbers pick. It repeats, so a model can only memorise it."""
    parts, number, following = [], 1, 1
    for _ in range(200):
        parts.append(_PHRASES[number % 8] * (following % 3 + 1))
        number, following = following, number + following
    return "".join(parts)


def built_in_text(name: str) -> str:
    if name != f"{BUILT_IN}fibonacci":
        raise PocketError(f"there is no text {name}: the built-in one is {BUILT_IN}fibonacci")
    return fibonacci_text()
