"""Tries are built once, kept in the user's cache, and memory-mapped. A damaged one is built again."""

import dataclasses
import hashlib
import io
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from ..data.trie import Trie, build_trie
from .files import write_atomically
from .locks import held

VERSION = 1
_WORTH_STORING = 100_000  # tokens
_PARTS = [field.name for field in dataclasses.fields(Trie)][2:]


def _mapped(folder: Path) -> list[np.ndarray]:
    parts = [np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in _PARTS]
    if _checksum(parts) != (folder / "crc32").read_bytes():
        raise ValueError("its checksum is wrong")
    return parts


def _checksum(parts: list[np.ndarray]) -> bytes:
    return str([(zlib.crc32(part.data), part.dtype.str) for part in parts]).encode()


def cached_trie(stream: np.ndarray, depth: int, boundary: int | None, root: Path | None = None) -> Trie:
    if len(stream) < _WORTH_STORING:
        return build_trie(stream, depth, boundary)
    name = f"v{VERSION}-{hashlib.sha256(stream.data).hexdigest()[:24]}-{depth}-{boundary}"
    folder = (root or platformdirs.user_cache_path("pocketlm") / "tries") / name
    with held(folder / ".lock", wait=True):
        with suppress(OSError, ValueError, EOFError):
            return Trie(depth, stream, *_mapped(folder))
        trie = build_trie(stream, depth, boundary)
        for part in _PARTS:
            np.save(content := io.BytesIO(), getattr(trie, part))
            write_atomically(folder / f"{part}.npy", content.getvalue())
        write_atomically(folder / "crc32", _checksum([getattr(trie, part) for part in _PARTS]))
        return Trie(depth, stream, *_mapped(folder))
