"""Read a corpus: a text file is one document, and a JSONL file is one a line."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import PocketError
from ..text import MAX_TEXT_BYTES, NotTextError, read_text
from .built_in import BUILT_IN, built_in_text
from .records import Prompted, completion_of

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Record = tuple[Any, str, int]  # the value, then "line" or "record", and its number

_VERSION_CONTROL = {"CVS", "RCS", "_darcs", "_svn"}  # the others are hidden
_MODEL_FILE = re.compile(r"(config|run)\.json|metrics\.jsonl|tokenizer\..*|.*\.safetensors")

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
            if completion_of(document).strip() or (
                isinstance(document, Prompted) and completion_of(document)
            ):
                documents.append(document)
        if len(documents) == before:
            raise PocketError(f"{source} is empty, or its texts or completions are: give one that holds text")
        if len({isinstance(document, Prompted) for document in (documents[0], *documents[before:])}) > 1:
            raise PocketError(
                f"{source} mixes plain text with prompt and completion records: "
                "train on the text first, then on the records with --init"
            )
    return documents


def _read_source(source: Path, text_field: str, encoding: str | None) -> Iterator[str]:
    if str(source).startswith(BUILT_IN):
        yield built_in_text(str(source))
        return
    if not source.is_dir():
        yield from _read_file(source, text_field, encoding)
        return
    for path in files_under(source):
        try:
            yield from _read_file(path, text_field, encoding)
        except NotTextError as error:
            log.warning("Skipped: %s", error)


def files_under(root: Path, unreadable: Callable[[OSError], None] | None = None) -> Iterator[Path]:
    """In order, without hidden files, version control, and what pocketlm itself has written."""
    for folder, subfolders, names in os.walk(root, onerror=unreadable):
        if {"experiment.toml", "plan.json"} <= set(names) or ".pocketlm-report" in names:
            subfolders[:] = names[:] = []
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and name not in _VERSION_CONTROL)
        if "model.safetensors" in names:
            names = [name for name in names if not _MODEL_FILE.fullmatch(name)]
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith((".", "index.sqlite")))
        yield from (path for path in paths if path.is_file())


def json_lines(path: Path, text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield _parsed(line, f"{path}, line {number}"), "line", number


def records_of(path: Path, text: str, text_field: str) -> Iterator[Record] | None:
    """None if the file is plain text."""
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(".json") and (records := _records_in_json(text, text_field)):
        return ((record, "record", number) for number, record in enumerate(records, 1))
    if name.endswith((".jsonl", ".ndjson")) or (
        name.endswith(".json") and _starts_with_record(text, text_field)
    ):
        return json_lines(path, text)
    return None


def _read_file(path: Path, text_field: str, encoding: str | None) -> Iterator[str]:
    records = records_of(path, text := read_text(path, encoding), text_field)
    if records is None:
        yield text
    for record, kind, number in records or ():
        yield document_of(record, text_field, f"{path}, {kind} {number}")


def key_of(record: Any, text_field: str) -> str | None:
    keys = list(record) if isinstance(record, dict) else []
    return text_field if text_field in keys else {key.lower(): key for key in keys}.get(text_field.lower())


def _fields_of(record: Any, text_field: str) -> list[str]:
    """The text's key, or else those of a prompt and its completion, or else none."""
    choices = ([key_of(record, name) for name in names] for names in ([text_field], ["prompt", "completion"]))
    return next(([key for key in keys if key] for keys in choices if all(keys)), [])


def _records_in_json(text: str, text_field: str) -> list[Any]:
    with suppress(PocketError):
        value = _parsed(text, "")
        if isinstance(value, list) and value and _fields_of(value[0], text_field):
            return value
    return []


def _starts_with_record(text: str, text_field: str) -> bool:
    with suppress(PocketError):
        return bool(_fields_of(_parsed(text.lstrip().partition("\n")[0], ""), text_field))
    return False


def _parsed(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "nested too deeply")
        raise PocketError(f"{place}: not JSON ({reason}); each line must be one object") from None


def document_of(record: Any, text_field: str, place: str) -> str:
    if not isinstance(record, dict):
        raise PocketError(f'{place}: not an object; write each line as {{"{text_field}": "..."}}')
    keys = _fields_of(record, text_field)
    if not keys:
        fields = ", ".join(map(repr, list(record)[:8])) or "none"
        raise PocketError(
            f"{place}: no field {text_field!r} (it has {fields}); "
            "give both prompt and completion, or name the text's field with --text-field"
        )
    for key in keys:
        if not isinstance(record[key], str | None):
            raise PocketError(f"{place}: field {key!r} is not a string; put the text in quotes")
    texts = [record[key] or "" for key in keys]
    return Prompted(*texts) if len(texts) == 2 else texts[0]
