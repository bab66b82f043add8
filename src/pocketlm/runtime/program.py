"""A list of kernel calls that runs inside compiled code, with no Python between them."""

from typing import Any

import numpy as np

from ..kernels.cpu.kernel import Kernel
from ..kernels.cpu.launch import run_calls

ROWS: Any = object()  # stands for the number of tokens in a pass, which is filled in at each run


class Program:
    def __init__(self) -> None:
        self._calls: list[tuple[Kernel, tuple[Any, ...]]] = []  # this keeps the arrays alive, too
        self._linked: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def add(self, kernel: Kernel, *arguments: Any) -> None:
        self._calls.append((kernel, arguments))

    def __add__(self, other: "Program") -> "Program":
        """Both programs in turn."""
        joined, (words, starts, slots), (more, later, others) = Program(), self.link(), other.link()
        joined._calls = self._calls + other._calls
        joined._linked = (
            np.concatenate([words, more]),
            np.concatenate([starts, later + len(words)]),
            np.concatenate([slots, others + len(words)]),
        )
        return joined

    def link(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compile or load the kernels. Returns the calls' words, where each starts, and where ROWS goes."""
        if self._linked is None:
            words, starts, slots = bytearray(), [], []
            for kernel, arguments in self._calls:
                starts.append(len(words) // 8)
                slots += [
                    starts[-1] + 1 + index for index, argument in enumerate(arguments) if argument is ROWS
                ]
                words += kernel.bind(*(0 if argument is ROWS else argument for argument in arguments))
            self._linked = (
                np.frombuffer(words, np.int64),
                np.array(starts, np.int64),
                np.array(slots, np.int64),
            )
        return self._linked

    def run(self, rows: int, threads: int, repeats: int = 1, stop: np.ndarray | None = None) -> None:
        words, starts, slots = self.link()
        words[slots] = rows
        run_calls(words, starts, repeats, np.zeros(1, np.int64) if stop is None else stop, threads)
