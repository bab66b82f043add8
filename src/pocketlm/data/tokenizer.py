"""What every tokenizer offers, and the guarantee that any string survives it."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from ..text import utf8

END_OF_TEXT = "<|endoftext|>"
_CHUNK = 2048
_BATCH, _ITEM_COST = 2**20, 64  # in characters
# Places where no supported tokenizer has a token that spans the cut.
_BOUNDARY = re.compile(r"(?<=[^\s]\n)(?=\S)|(?<=\w)(?= \w)")


def chunks(text: str, size: int = _CHUNK) -> Iterator[str]:
    """Pieces of about `size` characters that tokenize as the whole does."""
    start = 0
    while start < len(text):
        boundary = _BOUNDARY.search(text, start + size)
        stop = boundary.start() if boundary else len(text)
        yield text[start:stop]
        start = stop


def in_batches(
    texts: Sequence[str], encode: Callable[[list[str]], list[np.ndarray]], chunk: int, batch: int
) -> list[np.ndarray]:
    """Each text's ids, from calls on about `batch` characters, in chunks."""
    parts: list[list[np.ndarray]] = [[np.empty(0, np.int32)] for _ in texts]
    pending = ((index, piece) for index, text in enumerate(texts) for piece in chunks(text, chunk))
    while True:
        owners, pieces, size = [], [], 0
        for index, piece in pending:
            owners.append(index)
            pieces.append(piece)
            if (size := size + len(piece) + _ITEM_COST) >= batch:
                break
        if not pieces:
            return [np.concatenate(arrays) for arrays in parts]
        for index, ids in zip(owners, encode(pieces), strict=True):
            parts[index].append(ids)


def without_surrogates(text: str) -> str:
    """The tokenizer libraries refuse lone surrogates."""
    return text.encode("utf-8", "replace").decode()


class Tokenizer(ABC):
    """Every token spells some bytes, and the end-of-text token, which also starts a document, spells none."""

    kind: ClassVar[str]
    file_name: ClassVar[str]
    opens_prompts = True  # with the start token
    chat_template: str | None = None

    def __init__(self, pieces: Sequence[bytes], end_of_text: int | None) -> None:
        """A vocabulary that lacks some single bytes, or an end-of-text token, gets them at its end."""
        present = set(pieces)
        self.pieces = [*pieces, *(bytes([byte]) for byte in range(256) if bytes([byte]) not in present)]
        if end_of_text is None:
            end_of_text = len(self.pieces)
            self.pieces.append(b"")
        self.start_of_text = self.end_of_text = end_of_text
        self._byte_ids = {piece[0]: index for index, piece in enumerate(self.pieces) if len(piece) == 1}

    def __len__(self) -> int:
        return len(self.pieces)

    @abstractmethod
    def to_bytes(self) -> bytes:
        """The contents of the tokenizer's file."""

    @abstractmethod
    def _propose(self, texts: list[str]) -> list[list[int]]:
        """Ids for each text. They are checked, so they may be lossy."""

    def encode(self, text: str) -> np.ndarray:
        return self.encode_all([text])[0]

    def opened(self, prompt: np.ndarray) -> np.ndarray:
        """A prompt's ids as a model reads them."""
        return np.insert(prompt, 0, self.start_of_text) if self.opens_prompts or not len(prompt) else prompt

    def as_a_beginning(self, text: str) -> str:
        return text

    def encode_all(self, texts: Sequence[str], continuing: bool = False) -> list[np.ndarray]:
        """`continuing` texts follow others, which matters to tokenizers that put a space before a text."""
        texts = texts if continuing else list(map(self.as_a_beginning, texts))
        return self._encode_all(texts)

    def _encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        def checked(batch: list[str]) -> list[np.ndarray]:
            pairs = zip(batch, self._propose(batch), strict=True)
            return [np.fromiter(self._mended(*pair), np.int32) for pair in pairs]

        return in_batches(texts, checked, _CHUNK, _BATCH)

    def _mended(self, text: str, ids: list[int]) -> list[int]:
        """`ids` if they spell the text. Otherwise halve it until the character at fault can go as bytes."""
        if self.spell(ids) == utf8(text):
            return ids
        if len(text) == 1:
            return [self._byte_ids[byte] for byte in utf8(text)]
        middle = len(text) // 2
        boundary = _BOUNDARY.search(text, middle, middle + len(text) // 4)
        cut = boundary.start() if boundary else middle
        halves = [text[:cut], text[cut:]]
        return [
            token for pair in zip(halves, self._propose(halves), strict=True) for token in self._mended(*pair)
        ]

    def spell(self, ids: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in ids])

    def decode(self, ids: Iterable[int]) -> str:
        """The inverse of `encode`. Bytes that make no character become U+FFFD."""
        raw = self.spell(ids)
        try:
            return raw.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            return raw.decode("utf-8", "replace")

    def streaming_decoder(self) -> Callable[[int], str]:
        """A function from each next token to the whole characters that it completes."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return lambda token: decoder.decode(self.pieces[token])
