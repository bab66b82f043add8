"""The index on disk: one SQLite file, in which every value carries a checksum."""

import json
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from ..config.base import Settings
from ..config.retrieval import SearchSettings
from ..errors import PocketError
from ..formats.files import damaged, parse_record

FORMAT, VERSION, FILE = "pocketlm index", 1, "index.sqlite"
ENTRY = np.dtype([("id", "<u4"), ("length", "<u4"), ("english", "?")])
_SEALED = 0x2144DF1C  # the CRC of any bytes followed by their own
_SCHEMA = (
    "CREATE TABLE header (record BLOB)",
    "CREATE TABLE files (id INTEGER PRIMARY KEY, path BLOB UNIQUE, stamp BLOB)",
    # Ids are never reused, so postings may outlive their chunk.
    "CREATE TABLE chunks (id INTEGER PRIMARY KEY, file INTEGER, digest BLOB, record BLOB)",
    "CREATE INDEX chunks_by_file ON chunks (file)",
    "CREATE INDEX chunks_by_digest ON chunks (digest)",
    "CREATE TABLE entries (id INTEGER PRIMARY KEY, entry BLOB)",
    "CREATE TABLE postings (term TEXT, postings BLOB)",
    "CREATE INDEX postings_by_term ON postings (term)",
)


_Count = Annotated[int, Field(ge=0, lt=2**32)]
_Vector = Annotated[list[Annotated[float, Field(ge=-1.01, le=1.01)]], Field(min_length=1)]


class Header(Settings):
    settings: SearchSettings
    languages: list[Annotated[str, Field(pattern="^[a-zA-Z_-]{1,16}$")]] = Field(default_factory=list)
    centre: _Vector | None = None
    probe: _Vector | None = None  # one sentence's vector, to recognise the embedder by
    chunks: _Count = 0
    last_id: _Count = 0
    commits: _Count = 0  # these two since postings were last joined
    deleted: _Count = 0


def sealed(content: bytes) -> bytes:
    return content + zlib.crc32(content).to_bytes(4, "little")


def sealed_json(record: Any) -> bytes:
    return sealed(json.dumps(record, ensure_ascii=False).encode("utf-8", "surrogatepass"))


class Store:
    def __init__(self, path: Path, create: bool = False) -> None:
        self.path = path
        if not create and not path.is_file():
            raise PocketError(
                f"there is no index at {path.parent}: give a folder from `pocketlm index --out`"
            )
        with self._explained():
            address = f"{path.resolve().as_uri()}?mode={'rwc' if create else 'rw'}"
            self._connection = sqlite3.connect(
                address, timeout=120, isolation_level=None, check_same_thread=False, uri=True
            )
            self.execute, self.many = self._connection.execute, self._connection.executemany
            for pragma in ("trusted_schema = OFF", "secure_delete = ON", "cache_size = -65536"):
                self.execute(f"PRAGMA {pragma}")

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:
            kind = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
            if kind.startswith(("FULL", "IOERR", "READONLY", "CANTOPEN", "BUSY")):
                raise PocketError(
                    f"cannot use {self.path}: {error}; check its folder and the free space, then try again"
                ) from None
            raise damaged(self.path, error) from None

    @contextmanager
    def transaction(self, writing: bool = False) -> Iterator[None]:
        with self._explained(), self._connection:
            self.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield

    def unsealed(self, blob: Any) -> bytes:
        if not isinstance(blob, bytes) or zlib.crc32(blob) != _SEALED:
            raise damaged(self.path, "a checksum is wrong")
        return blob[:-4]

    def value(self, query: str, *parameters: Any) -> Any:
        return (self.execute(query, parameters).fetchone() or [None])[0]

    def is_empty(self) -> bool:
        return not self.value("SELECT count(*) FROM sqlite_master")

    def reset(self) -> None:
        for table in ("header", "files", "chunks", "entries", "postings"):
            self.execute(f"DROP TABLE IF EXISTS {table}")
        for statement in _SCHEMA:
            self.execute(statement)

    def header(self) -> dict[str, Any]:
        if self.is_empty():
            raise PocketError(f"{self.path.parent} holds no documents yet: run `pocketlm index` again")
        # A view or a trigger from elsewhere could run without end.
        if {sql for (sql,) in self.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL")} != {*_SCHEMA}:
            raise PocketError(f"{self.path} is damaged, or from a later release: index again, or upgrade")
        record = parse_record(
            self.unsealed(self.value("SELECT record FROM header")), self.path, FORMAT, VERSION
        )
        del record["format"], record["format_version"]
        try:
            return Header.parse(record).model_dump()
        except PocketError as error:
            raise damaged(self.path, error) from None

    def write_header(self, header: dict[str, Any]) -> None:
        self.execute("DELETE FROM header")
        record = {"format": FORMAT, "format_version": VERSION} | header
        self.execute("INSERT INTO header VALUES (?)", [sealed_json(record)])

    def chunk(self, chunk_id: int) -> dict[str, Any]:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            record = json.loads(self.unsealed(self.value("SELECT record FROM chunks WHERE id = ?", chunk_id)))
            if "id" in record and all(isinstance(record[key], str) for key in ("source", "title", "text")):
                return record
        raise damaged(self.path, "a chunk is not whole")

    def entries(self, code_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every ENTRY in order of id, the rows of those that have a vector, and their codes."""
        blobs = [self.unsealed(blob) for (blob,) in self.execute("SELECT entry FROM entries ORDER BY id")]
        sizes = np.fromiter(map(len, blobs), int) - ENTRY.itemsize
        if not np.isin(sizes, (0, code_bytes)).all():
            raise damaged(self.path, "an entry has the wrong size")
        entries, rows = b"".join(blob[: ENTRY.itemsize] for blob in blobs), np.flatnonzero(sizes)
        codes = np.frombuffer(b"".join(blob[ENTRY.itemsize :] for blob in blobs), np.int8)
        return np.frombuffer(entries, ENTRY), rows, codes.reshape(len(rows), code_bytes)
