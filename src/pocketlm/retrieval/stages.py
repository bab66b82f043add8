"""The three kinds of model in a pipeline, and opening one by name."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config.mixers import imported
from ..formats.reader import is_ours


class Answer(NamedTuple):
    text: str
    score: float  # comparable between passages
    start: int | None  # in the passage, if it is a quotation


class Embedder(ABC):
    window: int  # tokens of text at a time

    @abstractmethod
    def _tokens(self, texts: Sequence[str], queries: bool) -> list[Sequence[int]]: ...

    @abstractmethod
    def _vectors(self, windows: list[Sequence[int]]) -> np.ndarray: ...

    def embed(self, texts: Sequence[str], queries: bool = False) -> np.ndarray:
        """Unit vectors. A text longer than the window gets the mean of its parts."""
        parts = [[ids[span] for span in spans(len(ids), self.window)] for ids in self._tokens(texts, queries)]
        return unit(np.add.reduceat(unit(self._vectors([*itertools.chain(*parts)])), firsts(parts)))


class Reranker(ABC):
    @abstractmethod
    def logits(self, query: str, passages: Sequence[str]) -> np.ndarray:
        """The odds that each is relevant, by its best window."""


class Reader(ABC):
    @abstractmethod
    def read(self, question: str, passage: str) -> Answer: ...


def spans(length: int, room: int, overlap: int = 0) -> list[slice]:
    """The fewest windows of equal size that cover a length."""
    count = max(1, math.ceil((length - overlap) / (room - overlap)))
    size = math.ceil((length + (count - 1) * overlap) / count)
    starts = (index * (length - size) // max(1, count - 1) for index in range(count))
    return [slice(start, start + size) for start in starts]


def firsts(groups: Iterable[Sequence[Any]]) -> list[int]:
    """Where each group starts, once they are chained."""
    return [0, *itertools.accumulate(map(len, groups))][:-1]


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


@functools.lru_cache(4)
def _opened(kind: str, source: str, _stamps: tuple[int, ...], threads: int | None, quantised: bool) -> Any:
    if is_ours(Path(source)):
        return imported(f"{__package__}.own:Own{kind}")(source, threads)
    return imported(f"{__package__}.pretrained:Pretrained{kind}")(source, threads, quantised)


def open_stage(kind: type[Any], source: str, threads: int | None, quantised: bool = True) -> Any:
    """A pocketlm model, or a Hugging Face one. The last few stay open until their files change."""
    path = Path(source)
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stamps = tuple(file.stat().st_mtime_ns for file in files if file.exists())
    return _opened(kind.__name__, str(path.resolve()) if stamps else source, stamps, threads, quantised)
