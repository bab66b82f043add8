"""A streamed corpus in the cache: what a survey found, and its tokens, mapped into memory."""

import dataclasses
import hashlib
import json
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from ..data.stream import Advance, Source, Survey, survey
from ..data.tokenizer import Tokenizer
from ..errors import PocketError
from .files import read_tensors, replacing, write_tensors
from .locks import held

FORMAT, VERSION = "pocketlm survey", 1
_BATCH_CHARACTERS, _BATCHES_IN_FLIGHT = 3 * 2**20, 2  # the library spreads each over all cores
_ROOT = platformdirs.user_cache_path("pocketlm") / "tokens"
_KEPT = 3  # token files for one corpus, the latest used


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr((VERSION, *parts)).encode()).hexdigest()[:24]


def _mapped(path: Path, dtype: type[np.generic]) -> np.ndarray:
    """The file ends with the CRC of its tokens."""
    raw = np.memmap(path, np.uint8, "r")
    if zlib.crc32(raw[:-4].data) != int.from_bytes(raw[-4:].tobytes(), "little"):
        raise ValueError("its checksum is wrong")
    return np.asarray(raw[:-4]).view(dtype)


class TokenStore:
    def __init__(self, source: Source, hold_out: bool, advance: Advance) -> None:
        """It reads the corpus once, unless no file has changed since the last time."""
        self._source, files = source, [path.resolve() for path in source.files()]
        self._folder = _ROOT / _digest(files)
        statuses = [path.stat() for path in files if path.exists()]
        stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
        self._stamp = _digest(stamps, source.text_field, source.encoding, hold_out)
        with held(self._folder / ".lock", wait=True):
            self.survey = self._surveyed(hold_out, advance)

    def _surveyed(self, hold_out: bool, advance: Advance) -> Survey:
        path = self._folder / "survey.safetensors"
        with suppress(PocketError):
            tensors, record = read_tensors(path, FORMAT, VERSION)
            if record["stamp"] == self._stamp:
                return Survey(**json.loads(tensors["survey"].tobytes()))
        found = survey(self._source, hold_out, advance)
        for old in self._folder.glob("*.tokens"):
            if not old.name.startswith(found.fingerprint[:16]):
                old.unlink()
        content = np.frombuffer(json.dumps(dataclasses.asdict(found)).encode(), np.uint8)
        write_tensors(
            path, {"survey": content}, {"format": FORMAT, "format_version": VERSION, "stamp": self._stamp}
        )
        return found

    def _batches(self, stride: int, advance: Advance) -> Iterator[list[tuple[str, bool]]]:
        batch, size, starting, read = list[tuple[str, bool]](), 0, False, 0
        for number, (piece, starts) in enumerate(self._source.pieces(advance)):
            starting, read = starting or starts, read + len(piece)
            if self.survey.trains_on(number, stride):
                batch.append((piece, starting))
                size, starting = size + len(piece), False
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if read != self.survey.characters:
            raise PocketError("the text changed while it was being read: run the command again")
        yield batch

    def _encoded(self, tokenizer: Tokenizer, stride: int, advance: Advance) -> Iterator[np.ndarray]:
        """As `token_stream` lays it out. Reading and checking overlap with the library's work."""
        separator = np.array([tokenizer.end_of_text], np.int32)

        def encode(batch: list[tuple[str, bool]]) -> np.ndarray:
            texts = [tokenizer.as_a_beginning(piece) if starts else piece for piece, starts in batch]
            pairs = zip(tokenizer.encode_all(texts, continuing=True), batch, strict=True)
            parts = (part for ids, (_, starts) in pairs for part in (separator[: int(starts)], ids))
            return np.concatenate([separator[:0], *parts])

        with ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as pool:
            pending: deque[Future[np.ndarray]] = deque()
            for batch in self._batches(stride, advance):
                pending.append(pool.submit(encode, batch))
                if len(pending) > _BATCHES_IN_FLIGHT:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        yield separator

    def tokens(self, tokenizer: Tokenizer, limit: int | None, advance: Advance) -> np.ndarray:
        """Of at least `limit` characters. The share is a power of four, so that like budgets share a file."""
        stride = 1
        while limit and 4 * stride * limit <= self.survey.characters:
            stride *= 4
        name = _digest(tokenizer.kind, tokenizer.to_bytes(), stride, self.survey.valid_stride)
        path = self._folder / f"{self.survey.fingerprint[:16]}-{name}.tokens"
        dtype = np.uint16 if len(tokenizer) <= 2**16 else np.uint32
        with held(self._folder / ".lock", wait=True):
            with suppress(OSError, ValueError):
                tokens = _mapped(path, dtype)
                path.touch()
                return tokens
            others = sorted(self._folder.glob("*.tokens"), key=lambda file: -file.stat().st_mtime_ns)
            for old in (*others[_KEPT - 1 :], *self._folder.glob(".*.partial")):
                old.unlink()
            with replacing(path) as partial, partial.open("wb") as file:
                checksum = 0
                for ids in self._encoded(tokenizer, stride, advance):
                    file.write(raw := ids.astype(dtype).tobytes())
                    checksum = zlib.crc32(raw, checksum)
                file.write(checksum.to_bytes(4, "little"))
            return _mapped(path, dtype)
