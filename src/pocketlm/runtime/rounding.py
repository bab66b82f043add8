"""A ternary model's weights as the runtime rounds them, which spares packing the import of PyTorch."""

import numpy as np

from ..formats.files import Tensors
from ..formats.stored import SCALE, StoredModel, with_mixer_settings
from .body import add_body
from .builder import Builder


class _Collector(Builder):
    found: Tensors

    def rounded(self, name: str, trits: np.ndarray, scales: np.ndarray) -> None:
        self.found |= {name: trits, name + SCALE: scales}


def rounded_tensors(stored: StoredModel) -> Tensors:
    builder = _Collector(with_mixer_settings(stored, "gamma", stepping="exact"), 1)  # which uses every gate
    builder.found = dict(stored.tensors)
    add_body(builder, np.zeros(1, np.int64))
    return builder.found
