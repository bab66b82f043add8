"""The fixed geometry of H4 attention, and golden-ratio positions."""

import itertools

import numpy as np

PHI = (1 + 5**0.5) / 2
CHAMBERS = 16
# Simple roots of H4: neighbours meet at 144, 120 and 120 degrees, and the other pairs at right angles.
ROOTS = np.array([[0, 0, 0, 2], [0, 1 / PHI, -1, -PHI], [0, 0, 2, 0], [1 / PHI, -PHI, -1, 0]]) / 2


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def cell_600() -> np.ndarray:
    """The 120 vertices of the 600-cell, which are all the roots of H4."""
    signs = np.array(list(itertools.product((1, -1), repeat=4)))
    even = [order for order in itertools.permutations(range(4)) if np.linalg.det(np.eye(4)[list(order)]) > 0]
    golden = signs[:8] * [0, 1, PHI, 1 / PHI] / 2
    return np.concatenate([np.eye(4), -np.eye(4), signs / 2, *(golden[:, order] for order in even)])


def chamber(points: np.ndarray, roots: np.ndarray = ROOTS) -> np.ndarray:
    """From 0 to 15: bit i says on which side of root i's mirror a point lies."""
    return (points @ roots.T >= 0) @ (1 << np.arange(4))


def golden_positions(count: int, width: int) -> np.ndarray:
    """Unit rows whose pairs of columns turn by powers of the golden ratio."""
    angles = 2 * np.pi * np.outer(np.arange(count), PHI ** (-1 - np.arange(0, width, 2) / width))
    return unit(np.stack([np.cos(angles), np.sin(angles)], -1).reshape(count, -1)[:, :width]).astype(
        np.float32
    )


def fibonacci_extended(table: np.ndarray, count: int) -> np.ndarray:
    """`count` rows. One past the table sums the rows of the Fibonacci numbers that make up its position."""
    numbers, left = [1, 2], np.arange(len(table), count)
    while numbers[-1] < count:
        numbers.append(numbers[-1] + numbers[-2])
    rows = np.zeros((len(left), table.shape[1]), table.dtype)
    for number in reversed(numbers):
        rows[left >= number] += table[min(number, len(table) - 1)]
        left[left >= number] -= number
    return np.concatenate([table[:count], unit(rows)])
