"""MNIST read one pixel at a time, in one fixed random order."""

import hashlib
import logging
import math
import struct
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path

import numpy as np
import platformdirs

from ..errors import PocketError
from ..formats.files import write_atomically
from .base import Examples, Task

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist/"
# SHA-256 of each file once unzipped, so that any copy of the data passes, however it was compressed.
CHECKSUMS = {
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
}
_MAX_BYTES = 2**28


def _read_idx_bytes(content: bytes, source: object) -> bytes:
    try:
        return (
            zlib.decompressobj(31).decompress(content, _MAX_BYTES) if content[:2] == b"\x1f\x8b" else content
        )
    except zlib.error:
        raise PocketError(f"{source} is not a whole gzip file: download it again") from None


def download(folder: Path) -> Path:
    for name, checksum in CHECKSUMS.items():
        if (folder / name).exists():
            continue
        address = f"{MIRROR}{name}.gz"
        logging.getLogger(__name__).info("Downloading %s", address)
        try:
            with urllib.request.urlopen(address, timeout=30) as response:
                content = _read_idx_bytes(response.read(_MAX_BYTES), address)
        except (OSError, HTTPException) as error:
            raise PocketError(
                f"cannot download {address} ({error}): give a folder of the IDX files with --data"
            ) from None
        if hashlib.sha256(content).hexdigest() != checksum:
            raise PocketError(f"{address} has the wrong checksum: give a folder of the IDX files with --data")
        write_atomically(folder / name, content)
    return folder


def read_idx(folder: Path, name: str, dimensions: int) -> np.ndarray:
    """Copies differ in whether they are zipped, and in a dot or a dash before `idx`."""
    found = (
        path
        for path in sorted(folder.glob("*"))
        if path.name.lower().removesuffix(".gz").replace(".", "-") == name
    )
    path = next((path for path in found if path.is_file()), None)
    if path is None:
        raise PocketError(f"{folder} has no {name} or {name}.gz: give the folder of MNIST's four IDX files")
    content, start = _read_idx_bytes(path.read_bytes(), path), 4 + 4 * dimensions
    shape = struct.unpack(f">{dimensions}I", content[4:start].ljust(start - 4, b"\0"))
    if content[:4] != bytes([0, 0, 8, dimensions]) or not 0 < math.prod(shape) == len(content) - start:
        raise PocketError(f"{path} is not a whole IDX file of bytes: download it again")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


class PermutedMnist(Task):
    def __init__(self, data: Path | None = None) -> None:
        folder = data or download(platformdirs.user_cache_path("pocketlm") / "mnist")
        self._train, self._test = (
            Examples(
                read_idx(folder, f"{part}-images-idx3-ubyte", 3),
                read_idx(folder, f"{part}-labels-idx1-ubyte", 1),
            )
            for part in ("train", "t10k")
        )
        sides = (self._train, self._test)
        if any(
            len(s.inputs) != len(s.targets) or s.inputs.shape[1:] != self._train.inputs.shape[1:]
            for s in sides
        ):
            raise PocketError(
                f"the IDX files in {folder} differ in their counts or sizes: give one matching set"
            )
        self.length, self.epoch_examples = self._train.inputs[0].size, len(self._train.inputs)
        self._order = np.random.default_rng(0).permutation(self.length)
        some = self._train.inputs[:2000]
        self._mean, self._spread = float(some.mean()), float(some.std()) or 1.0
        classes = int(max(side.targets.max() for side in sides)) + 1
        self.model = {"input_features": 1, "head": "class", "outputs": classes, "pooling": "last"}
        self.defaults = {
            "width": 32,
            "layers": 2,
            "batch_size": 32,
            "learning_rate": 0.02,
            "dplr.state_size": 128,
            "gamma.state_size": 128,
        }
        self.defaults |= {"shortest_memory": 50, "longest_memory": 2000}  # the answer needs every pixel

    def _sequences(self, images: np.ndarray, labels: np.ndarray) -> Examples:
        pixels = images.reshape(len(images), -1)[:, self._order, None].astype(np.float32)
        return Examples(np.ascontiguousarray((pixels - self._mean) / self._spread), labels.astype(np.int64))

    def training_examples(self, random: np.random.Generator, count: int, progress: float) -> Examples:
        chosen = random.integers(len(self._train.inputs), size=count)
        return self._sequences(self._train.inputs[chosen], self._train.targets[chosen])

    def test_examples(self, random: np.random.Generator) -> Examples:
        return self._sequences(*self._test)
