"""A model as it is stored: its shape, its tokenizer and its weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..config.model import ModelConfig
from ..data.tokenizer import Tokenizer
from ..data.tokenizer_kinds import KINDS, parse_tokenizer
from ..errors import PocketError
from ..kernels.geometry import fibonacci_extended
from .files import Tensors, damaged

SCALE = ".scale"  # a tensor of integers has one with this suffix beside it, holding a scale for each row


@dataclass(frozen=True)
class StoredModel:
    path: Path
    config: ModelConfig
    tokenizer: Tokenizer
    tensors: Tensors  # named as in the backbone
    packed: bool

    def __post_init__(self) -> None:
        config, table = self.config, self.tensors.get("positions", np.empty(0))
        if config.added_positions != "none" and table.shape != (config.context, config.width):
            raise damaged(self.path, f"it has no tensor positions of shape {[config.context, config.width]}")

    def as_float(self, name: str) -> np.ndarray:
        scales = self.tensors.get(name + SCALE)
        return self.tensors[name] if scales is None else self.tensors[name] * scales[:, None]

    def parameter_names(self) -> list[str]:
        return [
            name
            for name in self.tensors
            if name.removesuffix(SCALE) == name or name[: -len(SCALE)] not in self.tensors
        ]

    def parameter_count(self) -> int:
        names = {name for name in self.parameter_names() if not name.endswith((".roots", "injection.fill"))}
        fixed = set() if self.config.added_positions == "learned" else {"positions"}
        return sum(self.tensors[name].size for name in names - fixed)


def with_mixer_settings(stored: StoredModel, mixer: str, **changes: Any) -> StoredModel:
    mixers = stored.config.mixer_settings
    changed = mixers | {mixer: mixers.get(mixer, {}) | changes}
    return replace(stored, config=stored.config.model_copy(update={"mixer_settings": changed}))


def with_context(stored: StoredModel, context: int) -> StoredModel:
    config = ModelConfig.parse(stored.config.model_dump() | {"context": context})
    tensors = dict(stored.tensors)
    if context > stored.config.context and not config.stretches:
        raise PocketError(
            f"{stored.path} has {config.added_positions} positions for {stored.config.context} tokens: "
            "give a context no longer than that"
        )
    if "positions" in tensors:
        tensors["positions"] = fibonacci_extended(tensors["positions"], context)
    return replace(stored, config=config, tensors=tensors)


def describe(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    return {"model": config.resolved().model_dump(mode="json"), "tokenizer": tokenizer.kind}


def tokenizer_kind(record: dict[str, Any], path: Path) -> str:
    if record.get("tokenizer") not in list(KINDS):
        raise damaged(path, "it names no known tokenizer")
    return str(record["tokenizer"])


def assemble(
    path: Path, record: dict[str, Any], tokenizer_file: bytes, tensors: Tensors, packed: bool
) -> StoredModel:
    try:
        config = ModelConfig.parse(record.get("model", ()))
    except PocketError as error:
        raise damaged(path, error) from None
    tokenizer = parse_tokenizer(tokenizer_kind(record, path), tokenizer_file, path)
    if len(tokenizer) != config.vocab_size:
        raise damaged(path, f"its tokenizer has {len(tokenizer)} tokens and its model {config.vocab_size}")
    for name, tensor in tensors.items():
        scales = tensors.get(name + SCALE)
        if scales is None:
            fits = tensor.dtype == np.float32 and bool(np.isfinite(tensor).all())
        else:
            fits = tensor.dtype == np.int8 and tensor.ndim == 2 and scales.shape == tensor.shape[:1]
        if not fits:
            raise damaged(path, f"{name} is neither finite floats nor integers with a scale a row")
    return StoredModel(path, config, tokenizer, tensors, packed)
