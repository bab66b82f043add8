"""Pretrained encoders of the BERT family, under one set of names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import AliasChoices, ConfigDict, Field

from ..config.base import Scale, Settings, Size
from ..errors import PocketError
from .files import Tensors, damaged
from .hub import read_json, read_weights

LONGEST = 512  # tokens at a time, whatever the model allows
# Each family's names, to ours. The first match counts.
_RENAMED = {
    r"(?:self\.query|q_lin|attn\.q)": "query",
    r"(?:self\.key|k_lin|attn\.k)": "key",
    r"(?:self\.value|v_lin|attn\.v)": "value",
    r"(?:attention\.output\.dense|out_lin|attn\.o)": "out",
    r"(?:attention\.(?:output\.)?LayerNorm|sa_layer_norm)": "attention_norm",
    r"(?:intermediate\.dense|lin1)": "up",
    r"(?:output\.dense|lin2)": "down",
    r"(?:output\.LayerNorm|output_layer_norm)": "norm",
}


class BertConfig(Settings):
    model_config = ConfigDict(extra="ignore")

    model_type: Literal["bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet"]
    width: Annotated[Size, Field(validation_alias=AliasChoices("hidden_size", "dim"))]
    hidden: Annotated[Size, Field(validation_alias=AliasChoices("intermediate_size", "hidden_dim"))]
    layers: Annotated[Size, Field(validation_alias=AliasChoices("num_hidden_layers", "n_layers"))]
    heads: Annotated[Size, Field(validation_alias=AliasChoices("num_attention_heads", "n_heads"))]
    activation: Annotated[Literal["gelu"], Field(validation_alias=AliasChoices("hidden_act", "activation"))]
    layer_norm_eps: Scale = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False
    pad_token_id: Annotated[int, Field(ge=0)] | None = 0

    @property
    def first_position(self) -> int:
        return 0 if self.model_type in ("bert", "distilbert") else (self.pad_token_id or 0) + 1


@dataclass(frozen=True)
class Bert:
    path: Path
    config: BertConfig
    tensors: Tensors

    def tensor(self, name: str, *shape: int) -> np.ndarray:
        """A size of 0 stands for any."""
        found = self.tensors.get(name, np.empty(0))
        fits = found.ndim == len(shape) and all(b in (0, a) for a, b in zip(found.shape, shape, strict=True))
        if not fits or not found.size:
            raise damaged(self.path, f"it has no tensor {name} of shape {list(shape)}")
        return found

    def dense(self, name: str, x: np.ndarray, outputs: int = 0) -> np.ndarray:
        """One of the small layers of a head."""
        weight = self.tensor(f"{name}.weight", outputs, x.shape[-1])
        # Not `@`, whose threads would go on spinning on the cores that the encoder needs.
        return np.einsum("ti,oi->to", x, weight) + self.tensor(f"{name}.bias", len(weight))


def _our_name(name: str) -> str:
    name = re.sub(r"^(bert|distilbert|roberta|mpnet)\.", "", name)
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
    for pattern, ours in _RENAMED.items():
        if found := re.search(rf"layer\.(\d+)\..*?{pattern}\.(weight|bias)$", name):
            return f"{found[1]}.{ours}.{found[2]}"
    return name


def read_bert(folder: Path) -> Bert:
    record = read_json(folder / "config.json")
    try:
        config = BertConfig.parse(record)
    except PocketError as error:
        raise PocketError(
            f"{folder} is not an encoder that pocketlm runs ({error}): choose another"
        ) from None
    if config.is_decoder:
        raise PocketError(f"{folder} is a decoder: give an encoder")
    if config.width % config.heads:
        raise damaged(folder, "its heads do not divide its width")
    return Bert(folder, config, {_our_name(name): value for name, value in read_weights(folder).items()})
