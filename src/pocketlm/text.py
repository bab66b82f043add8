"""Files to text."""

import gzip
import json
import zlib
from pathlib import Path

from .errors import PocketError

MAX_TEXT_BYTES = 2**30  # a corpus is held in memory


class NotTextError(PocketError):
    """The file is binary, or in an encoding that it does not declare."""


def read_raw(path: Path) -> bytes:
    """A file's bytes, unzipped if it ends in .gz."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            raw = b"" if path.stat().st_size > MAX_TEXT_BYTES else file.read(MAX_TEXT_BYTES + 1)
        if max(len(raw), path.stat().st_size) > MAX_TEXT_BYTES:
            raise PocketError(
                f"{path} holds more than {MAX_TEXT_BYTES >> 20} MiB, the limit: use a part of it"
            )
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise PocketError(f"{path} is not a whole gzip file: download or compress it again") from None
    except OSError as error:
        raise PocketError(f"cannot read {path}: {error.strerror}; check the path") from None
    return raw


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text, with every line ending as a newline."""
    raw = read_raw(path)
    try:
        text = raw.decode(encoding or json.detect_encoding(raw))  # tells UTF-8, -16 and -32 apart
    except LookupError:
        raise PocketError(f"unknown encoding {encoding!r}: try one such as cp1252 or shift_jis") from None
    except UnicodeDecodeError as error:
        if b"\0" not in raw:
            line = raw.count(b"\n", 0, error.start) + 1
            raise NotTextError(
                f"{path}, line {line}: not {error.encoding} text; save it as UTF-8, "
                "or name its encoding, as in --encoding cp1252"
            ) from None
        text = "\0"
    if "\0" in text:
        raise NotTextError(f"{path} is a binary file: give a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def utf8(text: str) -> bytes:
    """Lone surrogates, which JSON escapes can produce, are kept."""
    return text.encode("utf-8", "surrogatepass")
