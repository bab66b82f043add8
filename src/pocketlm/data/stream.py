"""A corpus that is read in pieces and never held whole. Pieces are numbered, and the numbers split it."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import PocketError
from ..text import utf8
from .documents import Paths, files_of, stream_documents
from .records import Prompted
from .tokenizer import chunks

PIECE = 4096  # characters, or a few more
_LONGEST_PIECE = 2**16  # where a text has no place to cut
_VALID_CHARACTERS, _SAMPLE_CHARACTERS = 2**18, 2**22  # at most, and then half of that at least
_FEWEST_APART = 16

Advance = Callable[[float], None]


@dataclass(frozen=True)
class Source:
    paths: Paths
    text_field: str
    encoding: str | None

    def files(self) -> list[Path]:
        return [path for path, _ in files_of(self.paths)]

    def pieces(self, advance: Advance) -> Iterator[tuple[str, bool]]:
        """Each piece, and whether it starts a document. `advance` hears the share of the bytes read."""
        rest, starts = "", True
        for block, begins in stream_documents(self.paths, self.text_field, self.encoding, advance):
            if isinstance(block, Prompted):
                raise PocketError("prompt and completion records cannot be streamed: set stream=false")
            if begins and rest.strip():
                yield rest, starts
            starts, text = starts or begins, block if begins else rest + block
            *whole, rest = [
                chunk[at : at + _LONGEST_PIECE]
                for chunk in chunks(text, PIECE)
                for at in range(0, len(chunk), _LONGEST_PIECE)
            ] or [""]
            for piece in whole:
                yield piece, starts
                starts = False
        if rest.strip():
            yield rest, starts


class _EvenSample:
    """Every `stride`-th piece from `first` on. The stride doubles whenever they grow too many."""

    def __init__(self, first: int, stride: int, most: int) -> None:
        self._first, self.stride, self._most, self._size = first, stride, most, 0
        self.pieces: list[str] = []

    def offer(self, number: int, piece: str) -> None:
        if number % self.stride == self._first:
            self.pieces.append(piece)
            self._size += len(piece)
            if self._size > self._most:
                self.pieces, self.stride = self.pieces[::2], 2 * self.stride
                self._size = sum(map(len, self.pieces))


@dataclass(frozen=True)
class Survey:
    """What one pass over a corpus finds."""

    fingerprint: str
    characters: int
    sample: list[str]  # of the training pieces, for the tokenizer
    valid: list[str]
    valid_stride: int  # the pieces at 1, 1 + this, and so on are held out; 0 for none

    def trains_on(self, number: int, stride: int) -> bool:
        """With a stride, only on so many pieces apart."""
        return number % stride == 0 and not (self.valid_stride and number % self.valid_stride == 1)


def survey(source: Source, hold_out: bool, advance: Advance) -> Survey:
    digest, characters = hashlib.sha256(), 0
    sample, valid = _EvenSample(0, 2, _SAMPLE_CHARACTERS), _EvenSample(1, _FEWEST_APART, _VALID_CHARACTERS)
    for number, (piece, starts) in enumerate(source.pieces(advance)):
        digest.update(b"\0" * starts + utf8(piece))
        characters += len(piece)
        sample.offer(number, piece)
        valid.offer(number, piece)
    if not valid.pieces:
        raise PocketError(f"the text has {characters:,} characters, too few to stream: set stream=false")
    held = (valid.pieces, valid.stride) if hold_out else ([], 0)
    return Survey(digest.hexdigest(), characters, sample.pieces, *held)
