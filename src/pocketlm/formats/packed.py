"""The packed file: a whole ternary model, five weights to a byte, with int8 embeddings."""

import math
import zlib
from pathlib import Path

import numpy as np

from ..config.model import ModelConfig
from ..data.tokenizer import Tokenizer
from .files import Tensors, damaged, read_tensors, write_tensors
from .stored import SCALE, StoredModel, assemble, describe

FORMAT, VERSION = "pocketlm packed model", 1
_TOKENIZER = "tokenizer"
_INT8 = ("embedding.weight", "head.weight")
_MAX_TOKENIZER_BYTES = 2**27
_POWERS = 3 ** np.arange(5, dtype=np.uint8)
_TRITS_OF_BYTE = (np.arange(256)[:, None] // _POWERS % 3 - 1).astype(np.int8)


def pack_trits(trits: np.ndarray) -> np.ndarray:
    digits = np.pad((trits.ravel() + 1).astype(np.uint8), (0, -trits.size % 5))
    return digits.reshape(-1, 5) @ _POWERS


def unpack_trits(packed: np.ndarray, shape: list[int]) -> np.ndarray:
    return _TRITS_OF_BYTE.take(packed, axis=0).reshape(-1)[: math.prod(shape)].reshape(shape)


def packed_tensors(tensors: Tensors) -> tuple[Tensors, dict[str, tuple[int, ...]]]:
    """Each ternary matrix comes as int8 trits, with its scales beside it. Their shapes are returned too."""
    stored, shapes = dict(tensors), {}
    for name, tensor in tensors.items():
        if name + SCALE in tensors:
            stored[name], shapes[name] = pack_trits(tensor), tensor.shape
        elif name in _INT8:
            scales = np.maximum(np.abs(tensor).max(1), 1e-12) / 127
            stored[name], stored[name + SCALE] = np.rint(tensor / scales[:, None]).astype(np.int8), scales
    return stored, shapes


def save_packed(path: Path, config: ModelConfig, tokenizer: Tokenizer, tensors: Tensors) -> None:
    stored, shapes = packed_tensors(tensors)
    stored[_TOKENIZER] = np.frombuffer(zlib.compress(tokenizer.to_bytes()), np.uint8)
    header = {"format": FORMAT, "format_version": VERSION, "ternary": shapes}
    write_tensors(path, stored, header | describe(config, tokenizer))


def read_packed(path: Path) -> StoredModel:
    tensors, record = read_tensors(path, FORMAT, VERSION)
    try:
        vocabulary = zlib.decompressobj().decompress(tensors.pop(_TOKENIZER).tobytes(), _MAX_TOKENIZER_BYTES)
        for name, shape in record["ternary"].items():
            tensors[name] = unpack_trits(tensors[name], shape)
    except (zlib.error, LookupError, ValueError, TypeError, AttributeError) as error:
        raise damaged(path, error) from None
    return assemble(path, record, vocabulary, tensors, packed=True)
