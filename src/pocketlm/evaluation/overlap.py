"""How much of a validation text also occurs in training."""

import numpy as np

from ..data.records import completion_of
from ..text import utf8

SPAN = 64  # bytes; a power of two
_BLOCK = 2**18
_FILTER_BITS = 24


def _span_hashes(text: bytes) -> np.ndarray:
    """Of the SPAN bytes from each place. Each pass doubles the length that a hash covers."""
    hashes, covered = np.frombuffer(text, np.uint8).astype(np.uint64), 1
    while covered < SPAN:
        left = hashes[:-covered] * np.uint64(0x9E3779B97F4A7C15 + 2 * covered)
        hashes, covered = (left ^ (left >> np.uint64(29))) + hashes[covered:], 2 * covered
    return hashes


def overlap(train: list[str], valid: list[str]) -> float:
    """The share of the bytes that lie in a span of SPAN, or in a whole document, that training has too."""
    known, documents = set(train), [utf8(completion_of(document)) for document in valid]
    hashes = [_span_hashes(document) for document in documents]
    wanted, shift = np.unique(np.concatenate(hashes)), np.uint64(64 - _FILTER_BITS)
    # Most of the training text matches nothing, and a table rules it out faster than a search.
    possible, seen = np.zeros(2**_FILTER_BITS, bool), np.zeros(len(wanted), bool)
    possible[wanted >> shift] = True
    text = utf8("\0".join(train))
    for start in range(0, len(text), _BLOCK):
        block = _span_hashes(text[start : start + _BLOCK + SPAN - 1])
        block = block[possible[block >> shift]]
        places = np.searchsorted(wanted, block).clip(max=len(wanted) - 1)
        seen[places[wanted[places] == block]] = True
    covered = 0
    for original, document, spans in zip(valid, documents, hashes, strict=True):
        starts = np.flatnonzero(seen[np.searchsorted(wanted, spans)])
        in_spans = int(np.diff(starts, append=len(document)).clip(max=SPAN).sum())
        covered += len(document) if original in known else in_spans
    return covered / sum(map(len, documents))
