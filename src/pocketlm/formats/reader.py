"""Open a model in either form."""

import os
from pathlib import Path

from ..errors import PocketError
from .folder import MODEL_FILES, read_folder
from .packed import read_packed
from .stored import StoredModel


def read_model(source: str | os.PathLike[str]) -> StoredModel:
    path = Path(source)
    if not path.exists():
        raise PocketError(f"there is no model at {path}: give a folder from `train` or a file from `export`")
    if path.is_file() and path.name in MODEL_FILES and (path.parent / "config.json").exists():
        path = path.parent
    return read_folder(path) if path.is_dir() else read_packed(path)
