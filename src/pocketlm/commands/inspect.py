"""`inspect`."""

import logging
import os
from typing import Any

import numpy as np

from ..config.mixers import mixer_names
from ..data.documents import Paths, read_documents
from ..errors import PocketError
from ..formats.files import parse_record, read_bytes
from ..formats.folder import RUN_FORMAT, RUN_RECORD, RUN_VERSION, WEIGHTS
from ..formats.reader import read_model
from ..formats.stored import StoredModel


def _diagnostics(stored: StoredModel, text: Paths | None) -> dict[str, Any]:
    config, tokenizer = stored.config, stored.tokenizer
    if not (config.ternary or "h4" in config.mixer) or not set(config.mixer) <= set(mixer_names()):
        return {}
    from ..evaluation.diagnostics import diagnose  # these load the kernels' compiler
    from ..model import Model

    def window_of(length: int) -> np.ndarray:
        if text:
            ids = tokenizer.encode("\n".join(read_documents(text))[: 64 * length]).tolist()
        else:
            ids = (
                Model(stored)
                .stream(max_tokens=length, temperature=1, seed=0, ignore_eos=True)
                .summary()["token_ids"]
            )
        return np.array([tokenizer.end_of_text, *ids][:length])

    return diagnose(stored, window_of)


def inspect(model: str | os.PathLike[str], text: Paths | None = None) -> dict[str, Any]:
    """What a model is, and how it was trained. Reading it verifies its checksums.

    H4 layers are measured on the start of `text`, or else on text that the model writes.
    """
    stored = read_model(model)
    tensors = {name: list(stored.tensors[name].shape) for name in sorted(stored.parameter_names())}
    fixed = {name for name in tensors if name.endswith((".roots", "injection.fill"))}
    fixed |= set() if stored.config.added_positions == "learned" else {"positions"}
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
        "diagnostics": _diagnostics(stored, text),
    }
