"""Turns stored weights into kernel calls. Kernels check no bounds, so every shape is checked here."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..formats.files import damaged
from ..formats.stored import SCALE, StoredModel
from ..kernels.cpu import activations, matmul, norm, quantise, ternary
from .arena import Arena
from .program import ROWS, Program

CHUNK = 256  # the most tokens in one pass
_WORTH_STARTING_THREADS = 2**26  # rows times bytes of weights, in one pass


class Builder(Arena):
    def __init__(self, stored: StoredModel, threads: int) -> None:
        super().__init__(threads)
        self.stored, self.config = stored, stored.config
        self.program = Program()
        self.position = np.zeros(1, np.int64)  # tokens seen
        self.places = np.zeros(CHUNK, np.int64)  # the position of each token in a pass
        self.states: list[np.ndarray] = []  # to be zeroed for a new sequence
        self.rewindable = self.config.context  # up to here, position and states say all about a sequence
        self.weight_bytes = 0
        # For diagnostics: each H4 layer's queries and keys, and each ternary matrix's share of zeros.
        self.points: dict[str, np.ndarray] = {}
        self.zero_shares: dict[str, float] = {}

    def state(self, *shape: int) -> np.ndarray:
        self.states.append(self.allocate(*shape))
        return self.states[-1]

    def reset(self) -> None:
        """Start a new sequence."""
        for state in (self.position, *self.states):
            state.fill(0)

    def threads_for(self, rows: int) -> int:
        return self.threads if rows * self.weight_bytes > _WORTH_STARTING_THREADS else 1

    def tensor(self, name: str, *shape: int, dtypes: tuple[Any, ...] = (np.float32,)) -> np.ndarray:
        tensor = self.stored.tensors.get(name)
        if tensor is None or tensor.shape != shape or tensor.dtype not in dtypes:
            raise damaged(self.stored.path, f"it has no tensor {name} of shape {list(shape)}")
        return tensor

    def matrix(self, name: str, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Floats and no scales, or integers and a scale for each row."""
        values = self.tensor(name, rows, columns, dtypes=(np.float32, np.int8))
        return values, self.tensor(name + SCALE, rows) if values.dtype == np.int8 else None

    def rounded(self, name: str, trits: np.ndarray, scales: np.ndarray) -> None:
        """Hears of each matrix that is rounded."""

    def linear(
        self, name: str, inputs: int, parts: tuple[int, ...], bias: bool, in_block: bool = True
    ) -> Callable[..., None]:
        """A function (x, out, rows) that adds the layer's product to the program."""
        outputs, is_ternary = sum(parts), in_block and self.config.ternary
        values, scales = self.matrix(f"{name}.weight", outputs, inputs)
        if is_ternary and scales is None:
            values, scales = quantise.ternarise(values, parts)
            self.rounded(f"{name}.weight", values, scales)
        for index, part in enumerate(np.split(values, np.cumsum(parts)[:-1]) if is_ternary else ()):
            self.zero_shares[f"{name}[{index}]" if len(parts) > 1 else name] = (
                1 - np.count_nonzero(part) / part.size
            )
        pack_integers = ternary.pack_ternary if is_ternary else ternary.pack_int8
        weights = self.placed(matmul.pack_floats(values) if scales is None else pack_integers(values))
        self.weight_bytes += weights.nbytes
        offsets = self.tensor(f"{name}.bias", outputs) if bias else None

        def apply(x: np.ndarray, out: np.ndarray, rows: int = ROWS) -> None:
            if scales is None:
                self.program.add(matmul.float_linear, x, weights, out, rows, inputs, outputs)
            else:
                scratch, sizes = self.scratch(ternary.scratch_size(CHUNK, inputs)), (rows, inputs, outputs)
                self.program.add(
                    ternary.integer_linear, x, weights, scales, out, *scratch, *sizes, not is_ternary
                )
            if offsets is not None:
                self.program.add(activations.add_rows, out, offsets, rows, outputs, 0)

        return apply

    def project(self, name: str, x: np.ndarray, parts: tuple[int, ...], bias: bool) -> np.ndarray:
        """Add a linear layer of a block, and return the buffer that receives its output."""
        out = self.shared(name.rpartition(".")[2], CHUNK, sum(parts))
        self.linear(name, x.shape[1], parts, bias)(x, out)
        return out

    def add_norm(self, name: str, stream: np.ndarray, update: np.ndarray) -> np.ndarray:
        """Add `update` into `stream`, and return the buffer that receives the normalised sum."""
        config, out = self.config, self.shared("normed", *stream.shape)
        weight = self.tensor(f"{name}.weight", config.width)
        bias = self.tensor(f"{name}.bias", config.width) if config.norm == "layer" else None
        # The first layer's update is the embedding, which is written straight into the stream.
        before = self.shared("zeros", *stream.shape) if update is stream else stream
        options = (ROWS, config.width, float(config.norm_eps), 0.0, 0)
        self.program.add(norm.add_norm, before, update, weight, bias, stream, out, None, *options)
        return out
