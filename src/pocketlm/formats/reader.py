"""Open a model in either form."""

import os
from pathlib import Path

from ..errors import PocketError
from .folder import CONFIG, MODEL_FILES, read_folder
from .hub import read_json
from .packed import read_packed
from .stored import StoredModel


def is_ours(path: Path) -> bool:
    """Otherwise it can only be a Hugging Face model."""
    return path.is_file() or (path.is_dir() and "model_type" not in read_json(path / CONFIG, {}))


def read_model(source: str | os.PathLike[str]) -> StoredModel:
    path = Path(source)
    if not path.exists():
        raise PocketError(f"there is no model at {path}: give a folder from `train` or a file from `export`")
    if path.is_file() and path.name in MODEL_FILES and (path.parent / CONFIG).exists():
        path = path.parent
    return read_folder(path) if path.is_dir() else read_packed(path)
