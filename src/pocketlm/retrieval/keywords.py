"""BM25. Each commit adds a row of postings for each of its terms, and `compact` joins a term's rows."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ..formats.files import damaged
from .store import Store, sealed

_POSTING = np.dtype([("chunk", "<u4"), ("count", "u1")])
_SATURATION, _LENGTH_SHARE = 0.9, 0.75  # k1 and b


def add_postings(store: Store, first_id: int, texts: Sequence[list[str]]) -> None:
    """For chunks with consecutive ids, each given as its terms."""
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    terms = np.fromiter(map(numbers.__getitem__, itertools.chain(*texts)), np.int64)
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    pairs, counts = np.unique(terms * len(texts) + owners, return_counts=True)
    postings = np.empty(len(pairs), _POSTING)
    postings["chunk"], postings["count"] = first_id + pairs % len(texts), counts.clip(max=255)
    raw, ends = postings.tobytes(), pairs.searchsorted(np.arange(len(numbers) + 1) * len(texts))
    parts = (raw[start:stop] for start, stop in itertools.pairwise((ends * _POSTING.itemsize).tolist()))
    store.many("INSERT INTO postings VALUES (?, ?)", map(_row, numbers, parts))


def _row(term: str, postings: bytes) -> tuple[str, bytes]:
    return term, sealed(postings)


def _joined(store: Store, rows: Iterator[tuple[str, bytes]]) -> np.ndarray:
    raw = b"".join(store.unsealed(blob) for _, blob in rows)
    if len(raw) % _POSTING.itemsize:
        raise damaged(store.path, "postings have the wrong size")
    return np.frombuffer(raw, _POSTING)


def compact(store: Store, last_id: int) -> None:
    """Leave one row a term, with no deleted chunk in it."""
    live = np.zeros(last_id + 1, bool)
    live[[chunk for (chunk,) in store.execute("SELECT id FROM entries")]] = True
    rows, kept = store.execute("SELECT term, postings FROM postings ORDER BY term, rowid"), []
    for term, group in itertools.groupby(rows, lambda row: row[0]):
        postings = _joined(store, group)
        if raw := postings[live.take(postings["chunk"], mode="clip")].tobytes():
            kept.append(_row(term, raw))
    store.execute("DELETE FROM postings")
    store.many("INSERT INTO postings VALUES (?, ?)", kept)


class Keywords:
    def __init__(self, store: Store, entries: np.ndarray) -> None:
        self._store, self._count, lengths = store, len(entries), entries["length"]
        self._ids = np.ascontiguousarray(entries["id"])
        average = max(1.0, lengths.sum() / max(1, len(lengths)))
        self._damping = (_SATURATION * (1 - _LENGTH_SHARE + _LENGTH_SHARE * lengths / average)).astype("f4")

    def _matches(self, stems: frozenset[str]) -> tuple[np.ndarray, np.ndarray]:
        """The rows that hold any of a word's stems, and how often."""
        query = f"SELECT term, postings FROM postings WHERE term IN ({','.join('?' * len(stems))})"
        postings = _joined(self._store, self._store.execute(query, list(stems)))
        rows = self._ids.searchsorted(postings["chunk"])
        live = self._ids.take(rows, mode="clip") == postings["chunk"]
        rows, counts = rows[live], postings["count"][live].astype("f4")
        if len(stems) > 1:
            counts = np.bincount(rows, counts)
            rows = np.flatnonzero(counts)
            counts = counts[rows]
        return rows, counts

    def scores(self, words: Sequence[frozenset[str]]) -> tuple[np.ndarray, dict[frozenset[str], float]]:
        """Each chunk's score, and each word's rarity."""
        scores, rarities = np.zeros(self._count, np.float32), {}
        for stems in words:
            rows, counts = self._matches(stems)
            rarities[stems] = math.log(1 + (self._count - len(rows) + 0.5) / (len(rows) + 0.5))
            scores[rows] += rarities[stems] * (1 + _SATURATION) * counts / (counts + self._damping[rows])
        return scores, rarities
