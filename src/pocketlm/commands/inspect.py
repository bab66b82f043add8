"""`inspect`."""

import os
from typing import Any

import numpy as np

from ..config.mixers import mixer_names
from ..data.documents import Paths, read_documents
from ..formats.folder import read_run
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
        return np.array([tokenizer.start_of_text, *ids][:length])

    return diagnose(stored, window_of)


def inspect(model: str | os.PathLike[str], text: Paths | None = None) -> dict[str, Any]:
    """What a model is, and how it was trained. Reading it verifies its checksums.

    H4 layers are measured on the start of `text`, or else on text that the model writes.
    """
    stored = read_model(model)
    tensors = {name: list(stored.tensors[name].shape) for name in sorted(stored.parameter_names())}
    files = [stored.path] if stored.packed else stored.path.glob("model*.safetensors")
    return {
        "path": str(stored.path),
        "format": "packed" if stored.packed else "folder",
        "bytes": sum(file.stat().st_size for file in files),
        "parameters": stored.parameter_count(),
        "tokenizer": stored.tokenizer.kind,
        "layers": stored.config.layer_mixers,
        "config": stored.config.model_dump(mode="json"),
        "tensors": tensors,
        "run": read_run(stored),
        "diagnostics": _diagnostics(stored, text),
    }
