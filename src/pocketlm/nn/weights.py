"""A backbone's weights to and from stored tensors."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..config.model import ModelConfig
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


def _load_weights(model: Backbone, stored: StoredModel) -> None:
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


class _SizedLike(TorchFunctionMode):
    """Stops a small file whose settings claim a vast model. The meta device would cost seconds of imports."""

    def __init__(self, stored: StoredModel) -> None:
        super().__init__()
        self._path, self._left = stored.path, 2**24 + 4 * sum(part.size for part in stored.tensors.values())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.randn, torch.rand, torch.zeros, torch.ones) and args:
            self._left -= math.prod(args if isinstance(args[0], int) else args[0])
            if self._left < 0:
                raise damaged(self._path, "its settings describe a larger model than it holds")
        return func(*args, **(kwargs or {}))


def backbone_of(stored: StoredModel, config: ModelConfig | None = None) -> Backbone:
    """`config` may differ from the stored one in what leaves the weights' shapes alone."""
    with torch.random.fork_rng(devices=[]), _SizedLike(stored):
        model = Backbone(config or stored.config)
    _load_weights(model, stored)
    return model.eval()


def stored_of(model: Backbone) -> StoredModel:
    """An unsaved model in the form that the runtime takes, for checks and timings that need no text."""
    return StoredModel(Path(), model.config, ByteTokenizer(), to_arrays(model.state_dict()), packed=False)
