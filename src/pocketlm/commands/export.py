"""`export`."""

import os
from pathlib import Path
from typing import Any

from ..errors import PocketError
from ..formats.packed import save_packed
from ..formats.reader import read_model


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str = "packed",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a ternary model as one small file."""
    if format != "packed":
        raise PocketError(f"cannot export as {format!r}: the one format is packed")
    path, stored = Path(out), read_model(model)
    if stored.packed:
        raise PocketError(f"{model} is already packed: give the folder it was exported from")
    if not stored.config.ternary:
        raise PocketError(
            f"{model} is a float model, and the packed format holds ternary weights: "
            "run the folder as it is, or train with --ternary"
        )
    if path.is_dir():
        raise PocketError(f"{path} is a folder: give a file name for --out, such as {path / 'model.pocket'}")
    if path.exists() and not overwrite:
        raise PocketError(f"{path} exists: choose another --out, or add --overwrite")
    from ..nn.weights import (
        backbone_of,
        ternary_arrays,
    )  # after the checks, because PyTorch is slow to import

    backbone = backbone_of(stored)
    save_packed(path, stored.config, stored.tokenizer, ternary_arrays(backbone))
    return {
        "out": str(path),
        "format": format,
        "bytes": path.stat().st_size,
        "parameters": backbone.parameter_count(),
    }
