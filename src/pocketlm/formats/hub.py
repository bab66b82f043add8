"""The files of a Hugging Face model, from a folder or by name."""

import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ..errors import PocketError
from ..extras import required
from .files import Tensors, damaged, read_bytes

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SELECTION: dict[str, Any] = {  # nothing that is pickled or can be run
    "allow_patterns": ["*.json", "model.safetensors", "model-*.safetensors"],
    "ignore_patterns": ["onnx/*", "openvino/*"],
}

log = logging.getLogger(__name__)


def is_hub_name(source: str) -> bool:
    """OWNER/NAME, unless a folder called OWNER shows that it is a mistyped path."""
    return bool(_NAME.fullmatch(source)) and not Path(source).parent.exists()


def _weight_files(folder: Path) -> list[Path]:
    shards = read_json(folder / "model.safetensors.index.json", {}).get("weight_map", {})
    return [folder / Path(name).name for name in sorted(set(shards.values())) or ["model.safetensors"]]


def _is_whole(folder: Path) -> bool:
    needed = (folder / "config.json", folder / "tokenizer.json", *_weight_files(folder))
    return all(path.exists() for path in needed)


def hub_folder(source: str) -> Path:
    """A model that is already in Hugging Face's cache needs no network."""
    if Path(source).is_dir():
        return Path(source)
    if not is_hub_name(source):
        raise PocketError(
            f"there is no model at {source}: give a folder, or a Hugging Face name as OWNER/NAME"
        )
    import huggingface_hub.constants

    # The cache's layout is public, and the library's own look-up takes a third of a second to import.
    cached = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}")
    with suppress(OSError):
        if _is_whole(folder := cached / "snapshots" / (cached / "refs" / "main").read_text().strip()):
            return folder
    log.info("Downloading %s from Hugging Face.", source)
    try:
        return Path(huggingface_hub.snapshot_download(source, **_SELECTION))
    except Exception as error:  # its own errors, and those of its HTTP library
        reason = str(error).strip().partition("\n")[0][:120]
        raise PocketError(
            f"cannot download {source} ({reason}): check the name and the network, or give a folder"
        ) from None


def read_json(path: Path, missing: Any = None) -> Any:
    """An object, or something of the type of `missing`, which also stands in for an absent file."""
    if missing is not None and not path.exists():
        return missing
    try:
        value = json.loads(read_bytes(path))
    except (ValueError, RecursionError):
        raise damaged(path, "not JSON") from None
    if not isinstance(value, dict if missing is None else type(missing)):
        raise damaged(path, "not the expected kind of JSON")
    return value


def _tensors_of(paths: Iterable[Path]) -> Iterable[tuple[str, np.ndarray]]:
    for path in paths:
        if not path.exists():
            raise PocketError(f"{path.parent} has no {path.name}: save the model as safetensors")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    if file.get_slice(name).get_dtype() == "BF16":
                        required("ml_dtypes")  # it teaches NumPy the type
                    yield name, file.get_tensor(name)
        except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:
            raise damaged(path, error) from None


def read_weights(folder: Path) -> Tensors:
    """Every tensor of floats, as float32."""
    return {
        name: tensor.astype(np.float32, copy=False)
        for name, tensor in _tensors_of(_weight_files(folder))
        if tensor.dtype.kind not in "iub"
    }
