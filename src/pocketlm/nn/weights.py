"""A backbone's weights to and from stored tensors."""

from pathlib import Path

import torch
from torch import Tensor

from ..data.tokenizer_kinds import ByteTokenizer
from ..formats.files import Tensors, damaged
from ..formats.stored import SCALE, StoredModel
from ..kernels.cpu.quantise import ternarise
from .backbone import Backbone
from .linear import BitLinear


def to_arrays(tensors: dict[str, Tensor]) -> Tensors:
    return {name: value.detach().cpu().numpy() for name, value in tensors.items()}


def _bit_linears(model: Backbone) -> dict[str, BitLinear]:
    return {
        f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, BitLinear)
    }


def ternary_arrays(model: Backbone) -> Tensors:
    """The weights, with each BitLinear's as trits and a scale for each row."""
    arrays = to_arrays(model.state_dict())
    for name, layer in _bit_linears(model).items():
        arrays[name], arrays[name + SCALE] = ternarise(arrays[name], layer.parts)
    return arrays


def load_weights(model: Backbone, stored: StoredModel) -> None:
    weights = {name: torch.tensor(stored.as_float(name)) for name in stored.parameter_names()}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise damaged(stored.path, str(error).splitlines()[1].strip()) from None
    if stored.packed:
        # Rounding scales by the mean magnitude, zeros included, and would shrink the weights again.
        for layer in _bit_linears(model).values():
            for part in layer.weight.data.split(list(layer.parts)):
                part /= (part != 0).float().mean().clamp(min=1e-8)


def backbone_of(stored: StoredModel) -> Backbone:
    with torch.random.fork_rng(devices=[]):
        model = Backbone(stored.config)
    load_weights(model, stored)
    return model.eval()


def stored_of(model: Backbone) -> StoredModel:
    """An unsaved model in the form that the runtime takes, for checks and timings that need no text."""
    return StoredModel(Path(), model.config, ByteTokenizer(), to_arrays(model.state_dict()), packed=False)
