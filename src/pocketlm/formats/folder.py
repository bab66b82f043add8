"""A model folder: config.json, model.safetensors and the tokenizer's file."""

import json
import logging
import zlib
from pathlib import Path
from typing import Any

from ..config.model import ModelConfig
from ..data.tokenizer import Tokenizer
from ..data.tokenizer_kinds import KINDS
from ..errors import PocketError
from .files import (
    Tensors,
    damaged,
    json_bytes,
    parse_record,
    read_bytes,
    read_tensors,
    write_atomically,
    write_tensors,
)
from .stored import StoredModel, assemble, describe, tokenizer_kind

FORMAT, VERSION = "pocketlm model", 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
RUN_RECORD, RUN_FORMAT, RUN_VERSION = "run.json", "pocketlm run", 1  # optional: how it was trained
MODEL_FILES = {CONFIG, WEIGHTS, *(kind.file_name for kind in KINDS.values())}
_HEADER = {"format": FORMAT, "format_version": VERSION}


def _fingerprint(content: bytes) -> int:
    # Blind to line endings, which git may change.
    return zlib.crc32(content.replace(b"\r", b""))


def _canonical(record: dict[str, object]) -> bytes:
    return json.dumps(record, sort_keys=True).encode()


def save_folder(path: Path, config: ModelConfig, tokenizer: Tokenizer, weights: Tensors) -> None:
    record, vocabulary = _HEADER | describe(config, tokenizer), tokenizer.to_bytes()
    # The weights vouch for the two files that give them their meaning.
    vouched = {CONFIG: _fingerprint(_canonical(record)), tokenizer.file_name: _fingerprint(vocabulary)}
    write_atomically(path / tokenizer.file_name, vocabulary)
    write_atomically(path / CONFIG, json_bytes(record))
    write_tensors(path / WEIGHTS, weights, _HEADER | {"files": vouched})


def read_folder(path: Path) -> StoredModel:
    if not (path / CONFIG).is_file():
        raise PocketError(f"{path} has no {CONFIG}: give the folder that `pocketlm train --out` wrote")
    record = parse_record(read_bytes(path / CONFIG), path / CONFIG, FORMAT, VERSION)
    tokenizer_name = KINDS[tokenizer_kind(record, path / CONFIG)].file_name
    vocabulary = read_bytes(path / tokenizer_name)
    tensors, header = read_tensors(path / WEIGHTS, FORMAT, VERSION)
    vouched = header.get("files")
    for name, content in ((CONFIG, _canonical(record)), (tokenizer_name, vocabulary)):
        if not isinstance(vouched, dict) or vouched.get(name) != _fingerprint(content):
            raise damaged(path / name, f"it is not the one that {WEIGHTS} was saved with")
    return assemble(path, record, vocabulary, tensors, packed=False)


def read_run(stored: StoredModel) -> dict[str, Any] | None:
    """How the model was trained, if its folder says."""
    if stored.packed or not (path := stored.path / RUN_RECORD).exists():
        return None
    try:
        return parse_record(read_bytes(path), path, RUN_FORMAT, RUN_VERSION)
    except PocketError as error:
        logging.getLogger(__name__).warning("The model is whole, but %s", error)
        return None
