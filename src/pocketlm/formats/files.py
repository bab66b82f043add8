"""Files that are written whole or not at all, and that are checked when read."""

import glob
import itertools
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..errors import PocketError

Tensors = dict[str, np.ndarray]


def unwritable(path: Path, error: OSError) -> PocketError:
    return PocketError(f"cannot write {path}: {error.strerror or error}; check its folder and the free space")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")  # two writers never share one
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        for left in path.parent.glob(f".{glob.escape(path.name)}.????????.partial"):  # by a kill
            left.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        if partial.exists():
            partial.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def unused_path(stem: str, suffix: str = "") -> Path:
    names = (
        Path(f"{stem}-{number}{suffix}" if number > 1 else stem + suffix) for number in itertools.count(1)
    )
    return next(name for name in names if not name.exists())


def damaged(path: Path, reason: object) -> PocketError:
    return PocketError(f"{path} is damaged ({reason}): restore it from a copy, or make it again")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise PocketError(f"cannot read {path}: {error.strerror}; restore it from a copy") from None


def json_bytes(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, indent=2).encode() + b"\n"


def parse_record(content: bytes | str, path: Path, kind: str, version: int) -> dict[str, Any]:
    """A JSON object that declares the given format, in a version that this release reads."""
    try:
        record = json.loads(content)
    except (ValueError, RecursionError):
        raise damaged(path, "not JSON") from None
    if not isinstance(record, dict) or record.get("format") != kind:
        raise PocketError(f"{path} is not a {kind} file: give one that pocketlm wrote")
    if record.get("format_version") != version:
        found = record.get("format_version")
        raise PocketError(
            f"{path} has format version {found!r}, and this release reads {version}: upgrade pocketlm"
        )
    return record


def _checksum(tensors: Tensors, header: str) -> str:
    value = zlib.crc32(header.encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        value = zlib.crc32(
            tensor.reshape(-1).data, zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(), value)
        )
    return f"{value:08x}"


def write_tensors(path: Path, tensors: Tensors, record: Mapping[str, Any]) -> None:
    """Safetensors with a JSON record in its metadata, and a checksum over both."""
    header, tensors = (
        json.dumps(record),
        {name: np.asarray(value, order="C") for name, value in tensors.items()},
    )
    write_atomically(
        path, safetensors.numpy.save(tensors, {"pocketlm": header, "crc32": _checksum(tensors, header)})
    )


def read_tensors(path: Path, kind: str, version: int) -> tuple[Tensors, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            record = parse_record(metadata.get("pocketlm", "{}"), path, kind, version)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:
        raise PocketError(
            f"{path} is damaged or is not a {kind} file ({error}): check the path, or restore it"
        ) from None
    if metadata.get("crc32") != _checksum(tensors, metadata["pocketlm"]):
        raise damaged(path, "its checksum is wrong")
    return tensors, record
