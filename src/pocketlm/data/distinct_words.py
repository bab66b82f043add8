"""Tokenize each distinct word of a batch once, where no token spans the space before a word."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from ..text import utf8

INNER = "\0"  # stands for a space after whitespace, which starts no word
_AFTER_WHITESPACE = re.compile(r" (?<=[\s\u180e] )")


def encode_by_words(
    texts: Sequence[str], encode: Callable[[list[str]], list[np.ndarray]], token_bytes: np.ndarray
) -> list[np.ndarray]:
    """What `encode` gives for the texts, none of which may hold INNER."""
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    edges, middles = [], []
    for text in texts:
        first, *words = _AFTER_WHITESPACE.sub(INNER, text).split(" ")
        edges += [first, f" {words.pop()}" if words else ""]  # the last may end in whitespace
        middles.append(np.fromiter(map(numbers.__getitem__, words), np.int32, len(words)))
    distinct = " ".join(["", *numbers])
    *edge_ids, ids = encode([part.replace(INNER, " ") for part in (*edges, distinct)])
    spaces = np.flatnonzero(np.frombuffer(utf8(distinct), np.uint8) == ord(" "))
    bounds = np.append(token_bytes[ids].cumsum().searchsorted(spaces, "right"), len(ids))
    order = np.concatenate(middles)
    counts = np.diff(bounds)[order]
    starts = np.append(0, counts.cumsum())
    joined = ids[np.repeat(bounds[order] - starts[:-1], counts) + np.arange(starts[-1])]
    parts = np.split(joined, starts[np.cumsum(list(map(len, middles)))])
    return [np.concatenate(three) for three in zip(edge_ids[::2], parts, edge_ids[1::2], strict=False)]
