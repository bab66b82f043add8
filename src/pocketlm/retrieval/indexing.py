"""Bring an index up to date. Each commit leaves it whole, and the next run goes on from there."""

import hashlib
import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config.retrieval import SearchSettings
from ..errors import PocketError
from ..text import utf8
from . import keywords
from .embedding import Embedding
from .sources import Chunk, Section, chunks_of, sections
from .store import ENTRY, Header, Store, sealed, sealed_json
from .words import ENGLISH, terms_of

_EMBEDDED_A_COMMIT, _CHUNKS_A_COMMIT = 256, 8192  # a few seconds of work either way
_MOST_COMMITS = 16  # before postings are joined
_MOST_DELETED = 0.1

log = logging.getLogger(__name__)


class _Added(NamedTuple):
    file: int
    digest: bytes
    record: bytes
    text: str
    language: str


def _digest(chunk: Chunk) -> bytes:
    return hashlib.blake2b(utf8(chunk.searched), digest_size=16).digest()


class Indexer:
    def __init__(self, store: Store, header: dict[str, Any], threads: int | None) -> None:
        self._store, self._header = store, header
        self._settings = SearchSettings.parse(header["settings"])
        self._embedding = Embedding(self._settings, header, store.path, threads)
        with store.transaction():
            rows = store.execute("SELECT path, id, stamp FROM files").fetchall()
        self._files = {Path(os.fsdecode(path)): (number, stamp) for path, number, stamp in rows}
        self._last_file = max((number for _, number, _ in rows), default=0)
        # For the next commit.
        self._added: list[_Added] = []
        self._statements: list[tuple[str, tuple[Any, ...]]] = []
        self._to_embed = 0
        self.counts = Counter(dict.fromkeys(("added", "changed", "deleted", "unchanged", "embedded"), 0))
        self.skipped: list[dict[str, str]] = []

    @staticmethod
    def new_header(settings: SearchSettings) -> dict[str, Any]:
        return Header(settings=settings).model_dump()

    def skip(self, path: Path, reason: str) -> None:
        log.warning("Skipped a file: %s", reason)
        self.skipped.append({"path": str(path), "reason": reason})

    def update(
        self, paths: dict[Path, bool], reading: dict[str, str], advance: Callable[[float], None]
    ) -> None:
        """Files that an earlier run indexed stay, unless they no longer exist."""
        sizes = [max(1, path.stat().st_size) if path.exists() else 1 for path in paths]
        done, total = 0, sum(sizes)

        def advance_within(before: int, size: int, share: float) -> None:
            advance((before + share * size) / total)

        for path, size in zip(paths, sizes, strict=True):
            self._update_file(path, reading, paths[path], partial(advance_within, done, size))
            advance((done := done + size) / total)
        self.commit()  # first, so that a file which has moved lends its vectors to its new self
        for path in self._files.keys() - paths:
            if not path.is_file():
                self._remove_file(path)
        self.commit(last=True)

    def _update_file(
        self, path: Path, given: dict[str, str], named: bool, advance: Callable[[float], None]
    ) -> None:
        """A file in a folder that could be read before is read the same way again."""
        before = self._files.get(path, (0, None))[1]
        kept = json.loads(self._store.unsealed(before))[1] if before else given
        reading: dict[str, Any] = {"text_field": "text", "encoding": None} | kept | (given if named else {})
        try:
            status = path.stat()
            stamp = sealed_json([(status.st_size, status.st_mtime_ns, status.st_ctime_ns), reading])
            if stamp == before:
                self.counts["unchanged"] += 1
                return
            found = sections(path, **reading)
        except (PocketError, OSError) as error:
            self.skip(path, str(error))
            if path in self._files:
                self._remove_file(path)
            return
        self.replace(path, stamp, found, advance)

    def _remove_chunks(self, ids: Iterable[int]) -> None:
        for chunk_id in ids:
            self._statements += [
                (f"DELETE FROM {table} WHERE id = ?", (chunk_id,)) for table in ("chunks", "entries")
            ]
            self._header["chunks"] -= 1
            self._header["deleted"] += 1

    def _stored(self, file: int) -> dict[bytes, list[tuple[int, bytes]]]:
        stored = defaultdict(list)
        with self._store.transaction():
            rows = self._store.execute("SELECT id, digest, record FROM chunks WHERE file = ?", [file])
            for chunk_id, digest, record in rows.fetchall()[::-1]:
                stored[digest].append((chunk_id, record))
        return stored

    def _remove_file(self, path: Path) -> None:
        file, _ = self._files.pop(path)
        self._remove_chunks(chunk_id for rows in self._stored(file).values() for chunk_id, _ in rows)
        self._statements.append(("DELETE FROM files WHERE id = ?", (file,)))
        self.counts["deleted"] += 1

    def replace(
        self, path: Path, stamp: bytes, found: list[Section], advance: Callable[[float], None]
    ) -> None:
        """Chunks whose text is as before stay. The stamp is written last, so a kill leaves the file due."""
        known = path in self._files
        self._last_file += not known
        file = self._files[path][0] if known else self._last_file
        stored, new = self._stored(file) if known else {}, []
        before = len(self._statements)
        for number, chunk in enumerate(chunks_of(found), 1):
            digest, chunk_id = _digest(chunk), f"{path}#{number}" if chunk.id is None else chunk.id
            fields = {"id": chunk_id, "source": str(path), "text": chunk.text, "title": chunk.title}
            record = sealed_json(fields | chunk.place)
            if not stored.get(digest):
                new.append((chunk, digest, record))
            elif (old := stored[digest].pop())[1] != record:
                self._statements.append(("UPDATE chunks SET record = ? WHERE id = ?", (record, old[0])))
        self._remove_chunks(chunk_id for rows in stored.values() for chunk_id, _ in rows)
        changed = new or len(self._statements) > before
        self.counts["added" if not known else "changed" if changed else "unchanged"] += 1
        self._statements.append(("REPLACE INTO files VALUES (?, ?, NULL)", (file, os.fsencode(path))))
        for done, (chunk, digest, record) in enumerate(new):
            if self._to_embed >= _EMBEDDED_A_COMMIT or len(self._added) >= _CHUNKS_A_COMMIT:
                self.commit()
                advance(done / len(new))
            self._added.append(_Added(file, digest, record, chunk.searched, chunk.language()))
            self._to_embed += self._settings.applies("embedder", self._added[-1].language == ENGLISH)
        self._statements.append(("UPDATE files SET stamp = ? WHERE id = ?", (stamp, file)))

    def _codes(self) -> list[bytes]:
        """Empty for a chunk that gets no vector. Text that the index already holds keeps the one it has."""
        wanted = {
            chunk.digest: chunk.text
            for chunk in self._added
            if self._settings.applies("embedder", chunk.language == ENGLISH)
        }
        codes = {}
        with self._store.transaction():
            for digest in wanted:
                query = "SELECT entry FROM entries JOIN chunks USING (id) WHERE digest = ? LIMIT 1"
                if entry := self._store.value(query, digest):
                    codes[digest] = self._store.unsealed(entry)[ENTRY.itemsize :]
        if missing := [digest for digest in wanted if not codes.get(digest)]:
            rows = self._embedding.codes([wanted[digest] for digest in missing])
            codes |= {digest: row.tobytes() for digest, row in zip(missing, rows, strict=True)}
            self.counts["embedded"] += len(missing)
        return [codes.get(chunk.digest, b"") for chunk in self._added]

    def commit(self, last: bool = False) -> None:
        store, header, added, codes = self._store, self._header, self._added, self._codes()
        terms = [terms_of(chunk.text, chunk.language) for chunk in added]
        ids = range(header["last_id"] + 1, header["last_id"] + 1 + len(added))
        with store.transaction(writing=True):
            for statement, parameters in self._statements:
                store.execute(statement, parameters)
            for chunk_id, chunk, words, code in zip(ids, added, terms, codes, strict=True):
                entry = np.array((chunk_id, len(words), chunk.language == ENGLISH), ENTRY).tobytes()
                store.execute("INSERT INTO chunks VALUES (?, ?, ?, ?)", (chunk_id, *chunk[:3]))
                store.execute("INSERT INTO entries VALUES (?, ?)", (chunk_id, sealed(entry + code)))
            if added:
                keywords.add_postings(store, ids.start, terms)
                header["languages"] = sorted({*header["languages"], *(chunk.language for chunk in added)})
                header.update(
                    last_id=ids[-1], chunks=header["chunks"] + len(ids), commits=header["commits"] + 1
                )
            if last and (
                header["commits"] > _MOST_COMMITS or header["deleted"] > _MOST_DELETED * header["chunks"]
            ):
                keywords.compact(store, header["last_id"])
                header.update(commits=1, deleted=0)
            store.write_header(header)
        self._added, self._statements, self._to_embed = [], [], 0
