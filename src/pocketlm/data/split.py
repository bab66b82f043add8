"""Parts of a corpus: validation text, held out before anything is fitted, and even samples."""

import bisect
import itertools
import math

import numpy as np

from ..errors import PocketError
from .records import Prompted

MIN_CHARACTERS = 64
_PLACES = 8
_STRETCH = 8192
_SHORTEST_PIECE = 2048


def default_fraction(characters: int) -> float:
    """Enough to rank checkpoints, without costing a small corpus much text or a large one much time."""
    return min(max(0.01 * characters, 8192), 0.1 * characters, 131_072) / characters


def _hold_out_records(records: list[str], fraction: float, tail: bool) -> tuple[list[str], list[str]]:
    if len(records) < 2:
        raise PocketError("there is one record, and training needs another to validate on: add more")
    order = np.arange(len(records))[::-1] if tail else np.random.default_rng(0).permutation(len(records))
    held = set(order[: max(1, round(fraction * len(records)))].tolist())
    return [r for at, r in enumerate(records) if at not in held], [records[at] for at in sorted(held)]


def hold_out(
    documents: list[str], fraction: float | None = None, tail: bool = False
) -> tuple[list[str], list[str]]:
    """Training and validation documents. The corpus is cut into equal parts, and each gives its end.

    With `tail` there is one part, cut exactly. Records stay whole.
    """
    if isinstance(documents[0], Prompted):
        return _hold_out_records(documents, fraction or 0.1, tail)
    starts = [0, *itertools.accumulate(map(len, documents))]
    total = starts[-1]
    if total < MIN_CHARACTERS:
        raise PocketError(f"the text has {total} characters, and training needs {MIN_CHARACTERS}: add more")
    wanted = max(1, round(total * (fraction or default_fraction(total))))
    places = min(_PLACES, max(1, wanted // _SHORTEST_PIECE))
    length = wanted // places

    def snapped(cut: int) -> int:
        """The start of a document near `cut`, or else of a line, or else of a word."""
        index, reach = bisect.bisect_right(starts, cut) - 1, length // 3
        nearest = min(starts[index : index + 2], key=lambda start: abs(start - cut))
        if abs(nearest - cut) <= reach:
            return nearest
        offset = cut - starts[index]
        found = (documents[index].rfind(mark, max(0, offset - reach), offset) for mark in ("\n\n", "\n", " "))
        return next(
            (starts[index] + at + size for at, size in zip(found, (2, 1, 0), strict=True) if at > 0), cut
        )

    ends = [total * (place + 1) // places for place in range(places)]
    spans = [(total - wanted, total)] if tail else [(snapped(end - length), snapped(end)) for end in ends]
    train, valid = [], []
    for document, start in zip(documents, starts, strict=False):
        kept, cursor = [], 0
        for low, high in spans:
            if low < start + len(document) and high > start:
                kept.append(document[cursor : max(low - start, 0)])
                valid.append(document[max(low - start, 0) : high - start])
                cursor = high - start
        # Rejoined, so that the model doesn't learn that documents end at the cuts.
        train.append("".join([*kept, document[cursor:]]))
    return [document for document in train if document], valid


def sample(documents: list[str], characters: int | None) -> list[str]:
    """About `characters` from all over the corpus: whole documents, or stretches of the long ones."""
    share = (characters or math.inf) / sum(map(len, documents))
    if share >= 1:
        return documents
    if isinstance(documents[0], Prompted):
        return _hold_out_records(documents, share, False)[1] if len(documents) > 1 else documents
    sampled, owed = [], 0.0
    for document in documents:
        kept = []
        for start in range(0, len(document), _STRETCH):
            stretch = document[start : start + _STRETCH]
            owed += share * len(stretch)
            if owed > 0:
                kept.append(stretch)
                owed -= len(stretch)
        sampled.append("".join(kept))
    return [document for document in sampled if document]
