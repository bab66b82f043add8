"""`ChamberTree`: exact search, and attention, over a growing set of points on the 3-sphere."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import PocketError
from .cpu import tree, tree_kernels, tree_search
from .cpu.kernel import padded
from .cpu.launch import run_on_threads
from .cpu.target import LANES
from .geometry import ROOTS, unit

MAX_BIAS = 25.0  # summaries hold e^bias in float32
MAX_FOUND = 4096
_ROOTS = ROOTS.astype(np.float32)
_UNUSED = np.zeros(0, np.float32)


class Found(NamedTuple):
    positions: np.ndarray  # [queries, k], best first; -1 where there are too few keys
    scores: np.ndarray  # temperature * q.k + bias
    scored: np.ndarray  # [queries]: how many distinct keys each query looked at


def tree_offsets(capacity: int, value_size: int) -> tuple[int, ...]:
    return (0, *tree.offsets.py_func(capacity, padded(value_size, LANES)))


def aligned_zeros(count: int) -> np.ndarray:
    block = np.zeros(count + 16, np.float32)
    return block[-block.ctypes.data % 64 // 4 :][:count]


def _points(name: str, vectors: ArrayLike) -> np.ndarray:
    array = np.atleast_2d(np.asarray(vectors, np.float64))
    if array.ndim != 2 or array.shape[1] != 4:
        raise PocketError(f"{name} have shape {list(array.shape)}: give rows of four numbers")
    with np.errstate(all="ignore"):
        points = np.ascontiguousarray(unit(array), np.float32)
    if not np.isfinite(points).all():
        raise PocketError(f"{name} must have a direction: leave out rows that are zero or not finite")
    return points


def _numbers(name: str, values: Any, shape: tuple[int, ...], limit: float) -> np.ndarray:
    array = np.ascontiguousarray(values, np.float32)
    if (
        array.shape not in (shape, shape[1:] if shape[0] == 1 else shape)
        or not (np.abs(array) <= limit).all()
    ):
        raise PocketError(f"{name} must have shape {list(shape)}, and lie between -{limit:g} and {limit:g}")
    return array


class ChamberTree:
    """Keys and queries are scaled to unit length. A key's position is the number of keys before it."""

    def __init__(self, value_size: int = 0) -> None:
        """With a `value_size`, each key has a value, and the tree can `attend`."""
        if not 0 <= value_size <= 65_536:
            raise PocketError(f"value_size is {value_size}: give a number from 0 to 65,536")
        self._size, self._capacity, self._lock = value_size, 0, threading.RLock()
        self._memory = aligned_zeros(tree_offsets(0, value_size)[-1])

    def __len__(self) -> int:
        return int(self._memory[tree.KEYS])

    def insert(
        self, keys: ArrayLike, values: ArrayLike | None = None, biases: ArrayLike | None = None
    ) -> None:
        self._walk(None, keys, values, biases, 1, 1.0, None)

    def search(
        self,
        queries: ArrayLike,
        k: int = 32,
        *,
        temperature: float = 1.0,
        keys: ArrayLike | None = None,
        values: ArrayLike | None = None,
        biases: ArrayLike | None = None,
    ) -> Found:
        """The exact best `k`. Given `keys`, each goes in just before the query of its row."""
        return self._walk(queries, keys, values, biases, k, temperature, None)[0]

    def attend(
        self,
        queries: ArrayLike,
        k: int = 32,
        *,
        temperature: float = 1.0,
        far_field: bool = True,
        keys: ArrayLike | None = None,
        values: ArrayLike | None = None,
        biases: ArrayLike | None = None,
    ) -> np.ndarray:
        """Softmax attention: the best `k` keys exactly and, with the far field, the rest by summaries."""
        if not self._size or (keys is None and not len(self)):
            raise PocketError("there are no values to attend to: give the tree a value_size, and insert some")
        return self._walk(queries, keys, values, biases, k, temperature, far_field)[1]

    def reserve(self, capacity: int) -> None:
        """Make room for so many keys now, so that no later insertion has to move the tree."""
        if capacity > tree.MAX_KEYS:
            raise PocketError(f"a tree holds at most {tree.MAX_KEYS:,} keys: use several")
        if capacity > self._capacity:
            capacity = min(max(capacity, 2 * self._capacity, 1024), tree.MAX_KEYS)
            before, after = tree_offsets(self._capacity, self._size), tree_offsets(capacity, self._size)
            memory = aligned_zeros(after[-1])
            for start, stop, target in zip(before, before[1:], after, strict=False):
                memory[target : target + stop - start] = self._memory[start:stop]
            self._memory, self._capacity = memory, capacity

    def _walk(
        self,
        queries: Any,
        keys: Any,
        values: Any,
        biases: Any,
        k: int,
        temperature: float,
        far_field: bool | None,
    ) -> tuple[Found, np.ndarray]:
        if not (k in range(1, MAX_FOUND + 1) and 0 < temperature <= 1e6):
            raise PocketError(
                f"k must be from 1 to {MAX_FOUND}, and the temperature above 0 and at most a million"
            )
        inserting, mixing = keys is not None, far_field is not None
        listing = queries is not None and not mixing
        keys = _points("keys", keys) if inserting else _UNUSED
        queries = _UNUSED if queries is None else _points("queries", queries)
        rows = len(keys if inserting else queries)
        if (listing or mixing) and len(queries) != rows:
            raise PocketError(
                f"there are {len(queries)} queries and {rows} keys: give one key for each query"
            )
        if inserting:
            values = _numbers(
                "values", np.zeros((rows, 0)) if values is None else values, (rows, self._size), 1e18
            )
            biases = _numbers("biases", np.zeros(rows) if biases is None else biases, (rows,), MAX_BIAS)
        elif values is not None or biases is not None:
            raise PocketError("values and biases belong to keys: give those too")
        shape = (rows * listing, k := int(k))
        found = Found(
            np.full(shape, -1, np.int64), np.full(shape, -math.inf, np.float32), np.zeros(rows, np.int64)
        )
        mixed = np.empty((rows * mixing, padded(self._size, LANES)), np.float32)
        work = aligned_zeros(tree_search.scratch_size(k))
        with self._lock:
            self.reserve(len(self) + len(keys))
            if len(self) or inserting:
                given = (keys, biases, values) if inserting else (_UNUSED,) * 3
                arrays = (
                    self._memory,
                    _ROOTS,
                    *given,
                    queries,
                    found.positions,
                    found.scores,
                    mixed if mixing else None,
                    found.scored,
                    work,
                )
                sizes = (self._capacity, int(self._size), rows, k, float(temperature))
                run_on_threads(
                    tree_kernels.walk.bind(*arrays, *sizes, inserting, listing, bool(far_field)), 1
                )
        return found, mixed[:, : self._size]
