"""Interpolated Kneser-Ney over bytes, with modified discounts: the floor that a model should beat."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data.tokenizer import Tokenizer
from ..text import utf8

ORDER = 7  # the most symbols that fit a 64-bit key
_START, _SYMBOLS = 256, 257
_PLAIN_DISCOUNTS = np.array([0.5, 1.0, 1.5])


def _grams(symbols: np.ndarray, order: int) -> np.ndarray:
    """For each symbol, it and those before it as one number, the oldest most significant."""
    padded, keys = np.pad(symbols, (order - 1, 0), constant_values=_START), np.zeros(len(symbols), np.int64)
    for offset in range(order):
        keys *= _SYMBOLS
        keys += padded[offset : offset + len(symbols)]
    return keys


def _discounts(counts: np.ndarray) -> np.ndarray:
    """For counts of 1, 2 and more. A text too small or too regular to estimate them gets plain ones."""
    tallies, levels = np.bincount(np.minimum(counts, 5), minlength=5)[1:5], np.arange(1, 4)
    if not tallies.all():
        return _PLAIN_DISCOUNTS
    estimates = levels - (levels + 1) * tallies[0] / (tallies[0] + 2 * tallies[1]) * tallies[1:] / tallies[:3]
    return estimates if (estimates > 0).all() else _PLAIN_DISCOUNTS


def _looked_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray, missing: float) -> np.ndarray:
    places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[places] == wanted, values[places], missing)


class _Level(NamedTuple):
    grams: np.ndarray
    kept: np.ndarray  # each gram's discounted share of its history
    histories: np.ndarray
    passed_down: np.ndarray  # the share that each history leaves to the order below


def _level(grams: np.ndarray, counts: np.ndarray, length: int) -> _Level:
    discounts = _discounts(counts) if length > 1 else _PLAIN_DISCOUNTS
    histories, taken = grams // _SYMBOLS, discounts[np.minimum(counts, 3) - 1]
    starts = np.flatnonzero(np.diff(histories, prepend=-1))
    totals = np.add.reduceat(counts, starts)
    kept = (counts - taken) / np.repeat(totals, np.diff(starts, append=len(grams)))
    return _Level(grams, kept, histories[starts], np.add.reduceat(taken, starts) / totals)


class KneserNey:
    """It scores windows of a tokenizer's tokens, so it loses its history exactly where a model does."""

    def __init__(self, documents: list[str], tokenizer: Tokenizer, order: int = ORDER) -> None:
        assert 1 <= order <= ORDER
        self._spellings = [list(piece) or [_START] for piece in tokenizer.pieces]
        encoded = [utf8(document) for document in documents]
        symbols = np.frombuffer(b"".join(encoded), np.uint8).astype(np.int16)
        symbols = np.insert(symbols, np.cumsum([len(document) for document in encoded]), _START)
        grams, counts = np.unique(_grams(symbols, order), return_counts=True)
        # The longest history at hand goes by how often a gram occurs, shorter ones by how many it ends.
        self._by_count: list[_Level] = [_level(grams, counts, order)]
        self._by_variety: list[_Level] = []
        for length in range(order - 1, 0, -1):
            grams, owner, variety = np.unique(
                grams % _SYMBOLS**length, return_inverse=True, return_counts=True
            )
            counts = np.bincount(owner, counts).astype(np.int64)
            self._by_count.insert(0, _level(grams, counts, length))
            self._by_variety.insert(0, _level(grams, variety, length))

    def _losses(self, symbols: np.ndarray, history: np.ndarray) -> np.ndarray:
        order = len(self._by_count)
        keys, chances = _grams(symbols, order), np.full(len(symbols), 1 / _SYMBOLS)
        for levels, applies in ((self._by_variety, np.greater), (self._by_count, np.equal)):
            for used, level in enumerate(levels):
                chosen = applies(history.clip(max=order - 1), used)
                grams = keys[chosen] % _SYMBOLS ** (used + 1)
                chances[chosen] *= _looked_up(level.histories, level.passed_down, grams // _SYMBOLS, 1.0)
                chances[chosen] += _looked_up(level.grams, level.kept, grams, 0.0)
        return -np.log(chances)

    def score(self, windows: list[np.ndarray], counts: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        """A token's loss is that of its bytes. It ranks no tokens, so none counts as the likeliest."""
        spelled = [self._spellings[token] for token in np.concatenate(windows).tolist()]
        symbols = np.array([symbol for spelling in spelled for symbol in spelling])
        token_starts = np.cumsum([0, *map(len, spelled)])
        bounds = np.cumsum([0, *map(len, windows)])
        history = np.arange(len(symbols)) - np.repeat(
            token_starts[bounds[:-1]], np.diff(token_starts[bounds])
        )
        losses = np.add.reduceat(self._losses(symbols, history), token_starts[:-1])
        return [
            (losses[end - count : end], np.zeros(count, bool))
            for end, count in zip(bounds[1:], counts, strict=True)
        ]
