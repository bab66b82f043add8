"""Rolling likelihood, as lm-evaluation-harness defines it.

Each document is scored on its own, each token exactly once, the first given the end-of-text token. Windows
advance by the whole context; the last reaches back to fill it, but scores only new tokens.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..data.tokenizer import Tokenizer
from ..text import utf8

_WINDOWS_AT_ONCE = 64


class Scorer(Protocol):
    def score(self, windows: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each window's tokens but the first: the loss in nats, and whether each was the likeliest."""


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


def rolling_windows(ids: np.ndarray, prefix: int, context: int) -> Iterator[tuple[np.ndarray, int]]:
    """Windows of at most context + 1 tokens, each with the number of tokens at its end to score."""
    stream = np.concatenate([[prefix], ids])
    for start in range(0, len(ids), context):
        stop = min(start + context, len(ids))
        yield stream[max(0, stop - context) : stop + 1], stop - start


class RollingText:
    """Documents cut into windows once, to be scored as often as needed."""

    def __init__(self, documents: list[str], tokenizer: Tokenizer, context: int) -> None:
        self._bytes = sum(len(utf8(document)) for document in documents)
        encoded = tokenizer.encode_all(documents)
        self.tokens = sum(map(len, encoded))
        windows = [
            window for ids in encoded for window in rolling_windows(ids, tokenizer.end_of_text, context)
        ]
        self._windows = sorted(windows, key=lambda window: len(window[0]))  # like lengths pad least

    def likelihood(self, scorer: Scorer, advance: Callable[[float], None] | None = None) -> Likelihood:
        """`advance` hears the share done so far."""
        nats, hits, done = 0.0, 0, 0
        for start in range(0, len(self._windows), _WINDOWS_AT_ONCE):
            windows, counts = zip(*self._windows[start : start + _WINDOWS_AT_ONCE], strict=True)
            for (losses, correct), count in zip(scorer.score(list(windows)), counts, strict=True):
                nats += float(losses[-count:].sum(dtype=np.float64))
                hits += int(correct[-count:].sum())
            done += sum(counts)
            if advance:
                advance(done / self.tokens)
        return Likelihood(nats, hits, self.tokens, self._bytes)
