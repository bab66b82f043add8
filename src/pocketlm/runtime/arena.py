"""Aligned memory for a program's weights and buffers."""

import math
from typing import Any

import numpy as np

from ..kernels.cpu.kernel import padded

_ALIGNMENT = 64
_ARENA_BYTES = 2**25


class Arena:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._shared: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}
        self._arena = np.empty(0, np.uint8)

    def allocate(self, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        """Aligned zeros, cut from large blocks because NumPy asks for huge pages for those."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._arena):
            block = np.zeros(max(size, _ARENA_BYTES) + _ALIGNMENT, np.uint8)
            self._arena = block[-block.ctypes.data % _ALIGNMENT :]
        array, self._arena = self._arena[:size], self._arena[padded(size, _ALIGNMENT) :]
        return array.view(dtype).reshape(shape)

    def shared(self, purpose: str, *shape: int) -> np.ndarray:
        """A buffer that every layer reuses, so that it stays in cache."""
        if (purpose, shape) not in self._shared:
            self._shared[purpose, shape] = self.allocate(*shape)
        return self._shared[purpose, shape]

    def scratch(self, size: int) -> tuple[np.ndarray, int]:
        """Private floats for each thread, and the stride between them."""
        stride = padded(size, _ALIGNMENT)
        return self.shared("scratch", self.threads, stride), stride

    def placed(self, array: np.ndarray) -> np.ndarray:
        copy = self.allocate(*array.shape, dtype=array.dtype)
        copy[...] = array
        return copy
