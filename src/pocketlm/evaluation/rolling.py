"""Rolling likelihood, as lm-evaluation-harness defines it.

Each document is scored on its own, each token exactly once, the first given the end-of-text token. Windows
advance by the whole context; the last reaches back to fill it, but scores only new tokens.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from ..data.records import completion_of, encode_parts
from ..data.tokenizer import Tokenizer
from ..text import utf8

_FEWEST_WINDOWS, _FEWEST_TOKENS = 64, 2**14  # in one call of a scorer


class Scorer(Protocol):
    def score(self, windows: list[np.ndarray], counts: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For so many of each window's last tokens: the loss in nats, and whether each was the likeliest."""


@dataclass(frozen=True)
class Likelihood:
    nats: float
    hits: int
    tokens: int
    bytes: int

    @property
    def bits_per_byte(self) -> float:
        return self.nats / self.bytes / math.log(2)

    def summary(self) -> dict[str, float]:
        with np.errstate(over="ignore"):
            per_byte, per_token = np.exp([self.nats / self.bytes, self.nats / self.tokens]).tolist()
        return {
            "bits_per_byte": self.bits_per_byte,
            "nats_per_byte": self.nats / self.bytes,
            "byte_perplexity": per_byte,
            "loss": self.nats / self.tokens,
            "perplexity": per_token,
            "accuracy": self.hits / self.tokens,
            "bytes": self.bytes,
            "tokens": self.tokens,
        }


def rolling_windows(
    given: np.ndarray, ids: np.ndarray, context: int, history: int = 0, fixed: bool = False
) -> Iterator[tuple[np.ndarray, int]]:
    """Windows of at most history + context + 1 tokens, each with the number of `ids` at its end to score.

    `fixed` windows score one token each, and only those with a whole context of text before them.
    """
    stream, stride = np.concatenate([given, ids]), 1 if fixed else context
    for start in range(max(len(given), fixed * (context + 1)), len(stream), stride):
        stop = min(start + stride, len(stream))
        yield stream[max(0, stop - history - context - 1) : stop], stop - start


class RollingText:
    """Documents cut into windows once, to be scored as often as needed. Prompts are read but not scored."""

    def __init__(
        self, documents: list[str], tokenizer: Tokenizer, context: int, history: int = 0, fixed: bool = False
    ) -> None:
        parts = list(encode_parts(documents, tokenizer))
        skipped = (ids[: fixed * max(0, context + 1 - len(given))] for given, ids in parts)
        self._bytes = sum(len(utf8(completion_of(document))) for document in documents)
        self._bytes -= sum(len(tokenizer.spell(ids)) for ids in skipped)
        self._cut(parts, context, history, fixed)

    @classmethod
    def of_parts(cls, parts: Sequence[tuple[np.ndarray, np.ndarray]], context: int, history: int) -> Self:
        """From the ids that are given and those to score. It knows no bytes, so it serves `by_document`."""
        text = cls.__new__(cls)
        text._cut(parts, context, history, False)
        return text

    def _cut(
        self, parts: Sequence[tuple[np.ndarray, np.ndarray]], context: int, history: int, fixed: bool
    ) -> None:
        self._documents, windows = len(parts), []
        for owner, (given, ids) in enumerate(parts):
            for window, count in rolling_windows(given, ids, context, history, fixed):
                # Prompts that begin alike become neighbours; otherwise like lengths do, which pad least.
                order = window[:-count].tobytes() if len(given) > 1 else b"", len(window)
                windows.append((order, window, count, owner))
        self._windows = [entry[1:] for entry in sorted(windows, key=lambda entry: entry[0])]
        self.tokens = sum(count for _, count, _ in self._windows)

    def by_document(self, scorer: Scorer, advance: Callable[[float], None] | None = None) -> np.ndarray:
        """[documents, 2]: nats, and hits. `advance` hears the share done so far."""
        sums, done = np.zeros((self._documents, 2)), 0
        size = max(
            _FEWEST_WINDOWS, _FEWEST_TOKENS // max((len(entry[0]) for entry in self._windows), default=1)
        )
        for start in range(0, len(self._windows), size):
            windows, counts, owners = zip(*self._windows[start : start + size], strict=True)
            for (losses, correct), owner in zip(scorer.score(list(windows), counts), owners, strict=True):
                sums[owner] += losses.sum(dtype=np.float64), correct.sum()
            done += sum(counts)
            if advance:
                advance(done / self.tokens)
        return sums

    def likelihood(self, scorer: Scorer, advance: Callable[[float], None] | None = None) -> Likelihood:
        nats, hits = self.by_document(scorer, advance).sum(0).tolist()
        return Likelihood(nats, int(hits), self.tokens, self._bytes)
