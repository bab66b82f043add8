"""`inspect`."""

import logging
import os
from typing import Any

from ..errors import PocketError
from ..formats.files import parse_record, read_bytes
from ..formats.folder import RUN_FORMAT, RUN_RECORD, RUN_VERSION, WEIGHTS
from ..formats.reader import read_model


def inspect(model: str | os.PathLike[str]) -> dict[str, Any]:
    """What a model is, and how it was trained. Reading it verifies its checksums."""
    stored = read_model(model)
    tensors = {name: list(stored.tensors[name].shape) for name in sorted(stored.parameter_names())}
    fixed = {"positions"} if stored.config.added_positions == "sinusoidal" else set()
    record, run = stored.path / RUN_RECORD, None
    if not stored.packed and record.exists():
        try:
            run = parse_record(read_bytes(record), record, RUN_FORMAT, RUN_VERSION)
        except PocketError as error:
            logging.getLogger(__name__).warning("The model is whole, but %s", error)
    return {
        "path": str(stored.path),
        "format": "packed" if stored.packed else "folder",
        "bytes": (stored.path if stored.packed else stored.path / WEIGHTS).stat().st_size,
        "parameters": sum(stored.tensors[name].size for name in tensors if name not in fixed),
        "tokenizer": stored.tokenizer.kind,
        "layers": stored.config.layer_mixers,
        "config": stored.config.model_dump(mode="json"),
        "tensors": tensors,
        "run": run,
    }
