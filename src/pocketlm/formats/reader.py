"""Open a model in either form."""

import os
from pathlib import Path

from ..errors import PocketError
from .folder import CONFIG, MODEL_FILES, read_folder
from .hf_import import read_hugging_face
from .hub import hub_folder, is_hub_name, read_json
from .packed import read_packed
from .stored import StoredModel


def is_ours(path: Path) -> bool:
    """Otherwise it can only be a Hugging Face model."""
    return path.is_file() or (path.is_dir() and "model_type" not in read_json(path / CONFIG, {}))


def read_model(source: str | os.PathLike[str]) -> StoredModel:
    path = Path(source)
    if not path.exists():
        if is_hub_name(name := path.as_posix()):
            return read_hugging_face(hub_folder(name))
        raise PocketError(
            f"there is no model at {path}: give a folder from `train`, a packed file, or a Hugging Face name"
        )
    if path.is_file() and path.name in MODEL_FILES and (path.parent / CONFIG).exists():
        path = path.parent
    if path.suffix.lower() == ".gguf":
        raise PocketError(f"{path} is for llama.cpp: give the model that it was exported from")
    return (
        read_packed(path)
        if path.is_file()
        else read_folder(path)
        if is_ours(path)
        else read_hugging_face(path)
    )
