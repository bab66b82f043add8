"""Read a corpus: a text file is one document, and a JSONL file is one a line."""

import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import PocketError
from ..text import MAX_TEXT_BYTES, NotTextError, decoded, lines_of, raw_blocks, read_text
from .built_in import BUILT_IN, built_in_text
from .records import Prompted, completion_of
from .tables import DATA_SET, SUFFIXES, data_set_files, table_rows

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Record = tuple[Any, str, int]  # the value, then "line", "record" or "row", and its number

_VERSION_CONTROL = {"CVS", "RCS", "_darcs", "_svn"}  # the others are hidden
_MODEL_FILE = re.compile(r"(config|run)\.json|metrics\.jsonl|tokenizer\..*|.*\.safetensors")

log = logging.getLogger(__name__)


def as_paths(paths: Paths) -> list[Path]:
    listed: list[Any] = (
        [paths] if isinstance(paths, str | os.PathLike) or hasattr(paths, "read") else list(paths)
    )
    for path in listed:
        if not isinstance(path, str | os.PathLike) or any(len(part) > 255 for part in Path(path).parts):
            raise PocketError(f"{path!r:.40} is not a path: save the text in a file, and give its path")
    return list(map(Path, listed))


def read_documents(paths: Paths, text_field: str = "text", encoding: str | None = None) -> list[str]:
    sources, size = as_paths(paths), 0
    documents: list[str] = []
    if not sources:
        raise PocketError("no data: name a text file, a JSONL file or a folder")
    for source in sources:
        before = len(documents)
        for document, _ in stream_documents(source, text_field, encoding):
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


def files_of(paths: Paths) -> list[tuple[Path, bool]]:
    """Each file, and whether it was found in a folder rather than named."""
    found = []
    for source in as_paths(paths):
        if (name := source.as_posix()).startswith(DATA_SET):
            found += [(path, False) for path in data_set_files(name)]
        elif (source / "dataset_dict.json").is_file():  # its other splits are not for training
            found += [(path, False) for path in sorted(source.glob("train/*.arrow"))]
        elif (source / "dataset_info.json").is_file() and any(source.glob("data-*.arrow")):
            found += [(path, False) for path in sorted(source.glob("data-*.arrow"))]
        else:
            found += [(path, True) for path in files_under(source)] if source.is_dir() else [(source, False)]
    return found


def stream_documents(
    paths: Paths, text_field: str, encoding: str | None, advance: Callable[[float], None] | None = None
) -> Iterator[tuple[str, bool]]:
    """Texts, and whether each begins a document. Given `advance`, files come in blocks, and have no limit."""
    files = files_of(paths)
    sizes, done = [max(1, path.stat().st_size if path.is_file() else 0) for path, _ in files], 0
    total = sum(sizes)

    def heard(offset: int) -> None:
        if advance:
            advance((done + offset) / total)

    for (path, in_folder), size in zip(files, sizes, strict=True):
        try:
            if str(path).startswith(BUILT_IN):
                yield built_in_text(str(path)), True
            elif path.suffix.lower() in SUFFIXES:
                yield from _documents(table_records(path, text_field), path, text_field)
            else:
                blocks = (
                    decoded(raw_blocks(path, heard), path, encoding)
                    if advance
                    else [read_text(path, encoding)]
                )
                yield from _read_blocks(iter(blocks), path, text_field)
        except NotTextError as error:
            if not in_folder:
                raise
            log.warning("Skipped a file: %s", error)
        heard(size)
        done += size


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


def json_lines(path: Path, blocks: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines_of(blocks), 1):
        if line.strip():
            yield _parsed(line, f"{path}, line {number}"), "line", number


def table_records(path: Path, text_field: str) -> Iterator[Record]:
    rows = table_rows(path, lambda columns: _fields_of(columns, text_field))
    return ((row, "row", number) for number, row in enumerate(rows, 1))


def _holds_lines(path: Path, start: str, text_field: str) -> bool:
    name = path.name.lower().removesuffix(".gz")
    return _starts_with_record(start, text_field) if name.endswith(".json") else _is_json(path)


def _is_json(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))


def records_of(path: Path, text: str, text_field: str) -> Iterator[Record] | None:
    """None if the file is plain text."""
    if _is_json(path) and (records := _records_in_json(text, text_field)):
        return ((record, "record", number) for number, record in enumerate(records, 1))
    return json_lines(path, [text]) if _holds_lines(path, text, text_field) else None


def _documents(records: Iterator[Record], path: Path, text_field: str) -> Iterator[tuple[str, bool]]:
    return ((document_of(record, text_field, f"{path}, {kind} {at}"), True) for record, kind, at in records)


def _read_blocks(blocks: Iterator[str], path: Path, text_field: str) -> Iterator[tuple[str, bool]]:
    first = next(blocks)
    if _holds_lines(path, first, text_field) and not first.lstrip().startswith("["):
        yield from _documents(json_lines(path, itertools.chain([first], blocks)), path, text_field)
    elif _is_json(path) and (records := records_of(path, first := "".join([first, *blocks]), text_field)):
        yield from _documents(records, path, text_field)
    else:
        yield first, True
        yield from ((block, False) for block in blocks)


def key_of(record: Any, text_field: str) -> str | None:
    keys = record if isinstance(record, dict) else ()
    return text_field if text_field in keys else {key.lower(): key for key in keys}.get(text_field.lower())


def _fields_of(record: Any, text_field: str) -> list[str]:
    """The text's key, or else those of a prompt and its completion, or else none."""
    choices = ([key_of(record, name) for name in names] for names in ([text_field], ["prompt", "completion"]))
    return next(([key for key in keys if key] for keys in choices if all(keys)), [])


def _records_in_json(text: str, text_field: str) -> list[Any]:
    with suppress(PocketError):
        value = _parsed(text, "") if text[:4096].lstrip().startswith("[") else None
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
    if isinstance(text := record.get(text_field), str):
        return text
    keys = _fields_of(record, text_field)
    if not keys:
        half = any(key_of(record, name) for name in ("prompt", "completion"))
        fields = ", ".join(map(repr, list(record)[:8])) or "none"
        raise PocketError(
            f"{place}: no field {text_field!r} (it has {fields}); "
            "name the text's field with --text-field" + ", or give both prompt and completion" * half
        )
    for key in keys:
        if not isinstance(record[key], str | None):
            raise PocketError(f"{place}: field {key!r} is not a string; put the text in quotes")
    texts = [record[key] or "" for key in keys]
    return Prompted(*texts) if len(texts) == 2 else texts[0]
