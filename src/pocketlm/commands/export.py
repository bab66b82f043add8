"""`export`."""

import os
from pathlib import Path
from typing import Any

from ..errors import PocketError
from ..formats.folder import CONFIG, read_run
from ..formats.gguf_export import save_gguf
from ..formats.graphs import foreign_part, split_tensors
from ..formats.hf_export import save_hugging_face
from ..formats.packed import save_packed
from ..formats.reader import is_ours, read_model
from ..formats.stored import StoredModel

_SUFFIXES = {"packed": "pocket", "gguf": "gguf", "hf": ""}


def _packed(path: Path, stored: StoredModel) -> dict[str, Any]:
    if stored.packed:
        raise PocketError(f"{stored.path} is already packed: give the folder it was exported from")
    if not stored.config.ternary:
        raise PocketError(
            f"{stored.path} is a float model, and the packed format holds ternary weights: "
            "export it as gguf or hf, or train with --ternary"
        )
    if stored.config.input_features or stored.config.uncompiled:
        from ..nn.weights import backbone_of, ternary_arrays

        tensors = ternary_arrays(backbone_of(stored))
    else:
        from ..runtime.rounding import rounded_tensors

        tensors = rounded_tensors(stored)
    save_packed(path, stored.config, stored.tokenizer, tensors)
    return {"parameters": stored.parameter_count()}


def _hugging_face(path: Path, stored: StoredModel) -> dict[str, Any]:
    if stored.config.head != "next_token" or stored.config.history:
        raise PocketError(
            f"{stored.path} is not a plain language model, so Transformers cannot run it: give one"
        )
    if stock := foreign_part(stored.config) is None:
        tensors = {part.transformers: values for part, values in split_tensors(stored)}
    else:
        from ..nn.weights import backbone_of, to_arrays

        tensors = to_arrays(backbone_of(stored).state_dict(prefix="backbone."))
    return save_hugging_face(path, stored, tensors, read_run(stored) or {}, stock)


def _check_target(path: Path, source: Path, format: str, overwrite: bool) -> None:
    if format != "hf" and path.is_dir():
        example = path / f"model.{_SUFFIXES[format]}"
        raise PocketError(f"{path} is a folder: give a file name for --out, such as {example}")
    if format == "hf" and path.is_file():
        raise PocketError(f"{path} is a file: give a folder for --out")
    beside = (
        path.exists()
        and path.resolve().parent == source.resolve()
        and path.suffix not in (".gguf", ".pocket")
    )
    if (
        (beside and path.is_file())
        or path.resolve() == source.resolve()
        or ((path / CONFIG).exists() and is_ours(path))
    ):
        raise PocketError(f"{path} holds a model's own files, or a config.json: choose another --out")
    if (path / "README.md").exists() and not (path / "model.safetensors").exists():
        raise PocketError(f"{path} has a README.md that an export would replace: choose another --out")
    if not overwrite and (any(path.iterdir()) if path.is_dir() else path.exists()):
        raise PocketError(f"{path} exists: choose another --out, or add --overwrite")


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    dtype: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a model as a packed file, a GGUF file for llama.cpp, or a Hugging Face folder."""
    format = format or ("gguf" if Path(out).suffix.lower() == ".gguf" else "packed")
    if format not in _SUFFIXES:
        raise PocketError(f"cannot export as {format!r}: choose from {', '.join(_SUFFIXES)}")
    if dtype and format != "gguf":
        raise PocketError("--dtype is for --format gguf: leave it out")
    path, stored = Path(out), read_model(model)
    _check_target(path, stored.path, format, overwrite)
    if format == "gguf":
        details = save_gguf(path, stored, dtype)
    else:
        details = (_packed if format == "packed" else _hugging_face)(path, stored)
    return {"out": str(path), "format": format, "bytes": path.stat().st_size} | details
