"""Read a corpus: a text file is one document, and a JSONL file is one a line."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import PocketError
from ..text import MAX_TEXT_BYTES, NotTextError, read_text

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

log = logging.getLogger(__name__)


def as_paths(paths: Paths) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def read_documents(paths: Paths, text_field: str = "text", encoding: str | None = None) -> list[str]:
    sources, size = as_paths(paths), 0
    documents: list[str] = []
    if not sources:
        raise PocketError("no data: name a text file, a JSONL file or a folder")
    for source in sources:
        before = len(documents)
        for document in _read_source(source, text_field, encoding):
            size += len(document)
            if size > MAX_TEXT_BYTES:
                raise PocketError(
                    f"the text passes {MAX_TEXT_BYTES >> 20} Mi characters at {source}: use less"
                )
            if document.strip():
                documents.append(document)
        if len(documents) == before:
            raise PocketError(f"{source} is empty: give a file or folder that holds text")
    return documents


def _read_source(source: Path, text_field: str, encoding: str | None) -> Iterator[str]:
    if not source.is_dir():
        yield from _read_file(source, text_field, encoding)
        return
    for folder, subfolders, names in os.walk(source):
        # Models kept beside the text are not part of it.
        subfolders[:] = sorted(
            name
            for name in subfolders
            if name[0] != "." and not Path(folder, name, "model.safetensors").exists()
        )
        for path in (Path(folder, name) for name in sorted(names) if name[0] != "."):
            try:
                yield from _read_file(path, text_field, encoding) if path.is_file() else ()
            except NotTextError as error:
                log.warning("Skipped: %s", error)


def _read_file(path: Path, text_field: str, encoding: str | None) -> Iterator[str]:
    text = read_text(path, encoding)
    if not path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
        yield text
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield _field_of(line, text_field, f"{path}, line {number}")


def _field_of(line: str, text_field: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "nested too deeply")
        raise PocketError(f"{place}: not JSON ({reason}); each line must be one object") from None
    if not isinstance(record, dict):
        raise PocketError(f'{place}: not an object; write each line as {{"{text_field}": "..."}}')
    key = text_field if text_field in record else {key.lower(): key for key in record}.get(text_field.lower())
    if key is None:
        fields = ", ".join(map(repr, list(record)[:8])) or "none"
        raise PocketError(f"{place}: no field {text_field!r} (it has {fields}); name one with --text-field")
    if not isinstance(record[key], str | None):
        raise PocketError(f"{place}: field {key!r} is not a string; put the text in quotes")
    return record[key] or ""
