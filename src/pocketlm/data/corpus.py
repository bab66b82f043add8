"""A corpus with its validation text set apart."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from ..text import utf8
from .documents import Paths, read_documents
from .records import Prompted, completion_of
from .split import default_fraction, hold_out


@dataclass(frozen=True)
class Corpus:
    train: list[str]
    valid: list[str]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for document in (*self.train, "", *self.valid):
            digest.update(utf8(document) + b"\0")
            if isinstance(document, Prompted):
                digest.update(b"%d\0" % document.start)
        return digest.hexdigest()


def read_corpus(
    data: Paths,
    valid: Paths | None,
    fraction: float | None,
    split: str,
    text_field: str,
    encoding: str | None,
    fraction_of: Callable[[int], float] = default_fraction,
) -> Corpus:
    """Without `valid` or a `fraction`, the share held out follows from the number of characters."""
    documents = read_documents(data, text_field, encoding)
    if valid:
        return Corpus(documents, read_documents(valid, text_field, encoding))
    characters = sum(len(completion_of(document)) for document in documents)
    return Corpus(*hold_out(documents, fraction or fraction_of(characters), split == "tail"))
