"""Files to text."""

import codecs
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .errors import PocketError

MAX_TEXT_BYTES = 2**30  # of what is held in memory
_BLOCK = 2**20


class NotTextError(PocketError):
    """The file is binary, or in an encoding that it does not declare."""


def raw_blocks(path: Path, advance: Callable[[int], None] | None = None) -> Iterator[bytes]:
    """A file's bytes, unzipped if it ends in .gz. `advance` hears how far into the file it is."""
    try:
        with path.open("rb") as stored:
            file = gzip.GzipFile(fileobj=stored) if path.suffix.lower() == ".gz" else stored
            while raw := file.read(_BLOCK):
                yield raw
                if advance and stored.seekable():
                    advance(stored.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise PocketError(f"{path} is not a whole gzip file: download or compress it again") from None
    except OSError as error:
        raise PocketError(f"cannot read {path}: {error.strerror}; check the path") from None


def _limited(path: Path) -> Iterator[bytes]:
    for before, raw in enumerate(raw_blocks(path)):
        if max(before * _BLOCK + len(raw), path.stat().st_size) > MAX_TEXT_BYTES:
            raise PocketError(
                f"{path} holds more than {MAX_TEXT_BYTES >> 20} MiB, the limit: use a part of it"
            )
        yield raw


def read_raw(path: Path) -> bytes:
    return b"".join(_limited(path))


def check_encoding(encoding: str | None) -> None:
    try:
        b" ".decode(encoding or "utf-8", "ignore")  # refuses codecs that are not for text
    except LookupError:
        raise PocketError(f"unknown encoding {encoding!r}: try one such as cp1252 or shift_jis") from None


def decoded(blocks: Iterator[bytes], path: Path, encoding: str | None) -> Iterator[str]:
    """With every line ending as a newline."""
    first, lines = next(blocks, b""), 1
    encoding = encoding or json.detect_encoding(first)  # tells UTF-8, -16 and -32 apart
    check_encoding(encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    for raw in itertools.chain([first], blocks, [b""]):
        try:
            text = decoder.decode(raw, final=not raw)
        except UnicodeError as error:
            if b"\0" not in raw:
                lines += raw.count(b"\n", 0, getattr(error, "start", 0))
                raise NotTextError(
                    f"{path}, line {lines}: not {encoding.removesuffix('-sig')} text; save it as UTF-8, "
                    "or give only files like it, with --encoding cp1252 or whichever it has"
                ) from None
            text = "\0"
        if "\0" in text:
            raise NotTextError(f"{path} is a binary file: give a text file")
        lines += text.count("\n")
        yield text


def read_text(path: Path, encoding: str | None = None) -> str:
    return "".join(decoded(_limited(path), path, encoding))


def lines_of(blocks: Iterable[str]) -> Iterator[str]:
    begun: list[str] = []
    for block in blocks:
        *ended, rest = block.split("\n")
        if ended:
            yield "".join([*begun, ended[0]])
            yield from ended[1:]
            begun = []
        begun.append(rest)
    yield "".join(begun)


def utf8(text: str) -> bytes:
    """Lone surrogates, which JSON escapes can produce, are kept."""
    return text.encode("utf-8", "surrogatepass")
