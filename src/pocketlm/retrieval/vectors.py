"""Unit vectors as bytes, and their cosines with a query. Every entry is scored, so none is ever missed."""

import numpy as np

from ..kernels import lattice
from ..kernels.cpu import e8, matmul
from ..kernels.cpu.launch import run_on_threads
from .stages import unit

_SPREAD = 3.2  # a coordinate's deviation in lattice units: more makes too many points wrap around
_BYTES_A_THREAD = 2**19


class Int8Vectors:
    """A byte a coordinate, of the direction from a centre that the vectors share.

    No length is stored: the one that puts a vector back on the unit sphere follows from its direction.
    """

    def __init__(self, centre: np.ndarray) -> None:
        self.centre, self.code_bytes = centre.astype(np.float32), len(centre)

    def _codes(self, directions: np.ndarray) -> np.ndarray:
        return np.rint(directions * (127 / np.abs(directions).max(1, keepdims=True).clip(1e-12))).astype("i1")

    def _arranged(self, codes: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(codes)

    def _scan(self, query: np.ndarray, threads: int) -> np.ndarray:
        """[2, count]: each code's product with the query, and with itself."""
        out = np.empty((2, self._count), np.float32)
        run_on_threads(matmul.dot_rows.bind(self._table, query, *out, *self._table.shape), threads)
        return out

    def encode(self, vectors: np.ndarray) -> np.ndarray:
        return self._codes(unit(vectors - self.centre))

    def load(self, codes: np.ndarray, threads: int) -> None:
        assert codes.shape[1:] == (self.code_bytes,) and codes.dtype == np.int8
        self._table, self._count = self._arranged(codes), len(codes)
        self._threads = max(1, min(threads, codes.size // _BYTES_A_THREAD))
        along, squares = self._scan(self.centre, self._threads)
        lengths = np.sqrt(squares).clip(1e-12)
        along /= lengths
        self._scales = (np.sqrt(along**2 + max(0, 1 - self.centre @ self.centre)) - along) / lengths

    def cosines(self, query: np.ndarray) -> np.ndarray:
        query = np.ascontiguousarray(query, np.float32).reshape(self.centre.shape)
        return self._scan(query, self._threads)[0] * self._scales + query @ self.centre


class E8Vectors(Int8Vectors):
    """Half a byte a coordinate: each eight of them are one point of the E8 lattice."""

    def __init__(self, centre: np.ndarray) -> None:
        super().__init__(centre)
        self._padding = -len(centre) % 8
        self.code_bytes = (len(centre) + self._padding) // 2

    def _codes(self, directions: np.ndarray) -> np.ndarray:
        scaled = np.pad(directions, [(0, 0), (0, self._padding)]) * (_SPREAD * len(self.centre) ** 0.5)
        return lattice.encode(scaled.reshape(-1, 8)).reshape(len(directions), self.code_bytes)

    def _arranged(self, codes: np.ndarray) -> np.ndarray:
        return lattice.side_by_side(codes)

    def _scan(self, query: np.ndarray, threads: int) -> np.ndarray:
        groups, _, lanes = self._table.shape
        out, query = np.empty((2, groups * lanes), np.float32), np.pad(query, (0, self._padding))
        run_on_threads(e8.scan.bind(self._table, query, *out, groups, self.code_bytes // 4), threads)
        return out[:, : self._count]


KINDS = {"int8": Int8Vectors, "e8": E8Vectors}


def centre_of(vectors: np.ndarray) -> np.ndarray:
    """Their mean, drawn towards zero the fewer they are."""
    return vectors.sum(0) / (len(vectors) + 8) * 0.98
