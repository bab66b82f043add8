"""Runs a pretrained encoder: sequences end to end with no padding, and products in int8."""

import math
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from ..formats.bert import LONGEST, Bert
from ..formats.files import damaged
from ..kernels.cpu import activations, encoder_attention, int8, matmul, norm
from ..kernels.cpu.launch import run_on_threads
from .arena import Arena
from .program import ROWS, Program

Tokens = tuple[Sequence[int], Sequence[int]]  # ids, and the segment of each


def _distance_buckets(longest: int) -> np.ndarray:
    """MPNet's 32 buckets, by a key's place less the query's: exact up to 8, then logarithmic up to 128."""
    offsets = np.arange(-longest, longest)
    far = 8 + (np.log2(np.abs(offsets).clip(8) / 8) * 2).astype(int)
    return 16 * (offsets > 0) + np.where(np.abs(offsets) < 8, np.abs(offsets), far.clip(max=15))


class BertRuntime(Arena):
    def __init__(self, bert: Bert, threads: int, first_only: bool, quantised: bool = True) -> None:
        """With `first_only`, the last layer works on each sequence's first token alone."""
        super().__init__(threads)
        self._bert, self._first_only, self._quantised = bert, first_only, quantised
        config, self._lock = bert.config, threading.Lock()
        self._words, positions = (
            bert.tensor(f"embeddings.{kind}_embeddings.weight", 0, config.width)
            for kind in ("word", "position")
        )
        self._positions = positions[config.first_position :][:LONGEST]
        self.longest, segments = len(self._positions), "embeddings.token_type_embeddings.weight"
        self._segments = (
            bert.tensor(segments, 0, config.width)
            if segments in bert.tensors
            else np.zeros_like(positions[:1])
        )
        self._biases = None
        if config.model_type == "mpnet":
            table = bert.tensor("encoder.relative_attention_bias.weight", 32, config.heads)
            self._biases = self.placed(table[_distance_buckets(LONGEST)].T)
        self._x, self._bounds = self.allocate(LONGEST, config.width), np.zeros(LONGEST + 2, np.int64)
        self._body = self._program = Program()
        self._add_norm("embeddings.LayerNorm", self.allocate(LONGEST, config.width))
        for layer in range(config.layers):
            self._add_layer(layer, last=layer == config.layers - 1)

    def _add_norm(self, name: str, update: np.ndarray) -> None:
        config, x = self._bert.config, self._x
        weight, bias = (self._bert.tensor(f"{name}.{part}", config.width) for part in ("weight", "bias"))
        options = (ROWS, config.width, float(config.layer_norm_eps), 0.0, 0)
        self._program.add(norm.add_norm, x, update, weight, bias, x, x, None, *options)

    def _add_linear(self, names: list[str], x: np.ndarray, each: int) -> np.ndarray:
        inputs, outputs, tensor = x.shape[1], each * len(names), self._bert.tensor
        weights = [tensor(f"{name}.weight", each, inputs) for name in names]
        weight = np.concatenate(weights) if len(names) > 1 else weights[0]
        bias = np.concatenate([tensor(f"{name}.bias", each) for name in names])
        out, sizes = self.shared(names[0].partition(".")[2], LONGEST, outputs), (ROWS, inputs, outputs)
        if self._quantised:
            panels = self.allocate(*int8.packed_shape(outputs, inputs), dtype=np.int32)
            scales, scratch = self.allocate(outputs), self.scratch(int8.scratch_size(inputs))
            run_on_threads(int8.pack.bind(weight, panels, scales, outputs, inputs), self.threads)
            self._program.add(int8.linear, x, panels, scales, bias, out, *scratch, *sizes)
        else:
            self._program.add(matmul.float_linear, x, self.placed(matmul.pack_floats(weight)), out, *sizes)
            self._program.add(activations.add_rows, out, bias, ROWS, outputs, 0)
        for name in names:
            del self._bert.tensors[f"{name}.weight"]  # four times the size of what is kept
        return out

    def _add_layer(self, layer: int, last: bool) -> None:
        config, mixed = self._bert.config, self.shared("mixed", *self._x.shape)
        width, size = config.width, config.width // config.heads
        qkv = self._add_linear([f"{layer}.{part}" for part in ("query", "key", "value")], self._x, width)
        buffers = (qkv, self._bounds, self._biases, mixed)
        scratch = self.scratch(encoder_attention.scratch_size(LONGEST, size))
        shape = (config.heads, size, LONGEST, last and self._first_only)
        self._program.add(encoder_attention.attend_both_ways, *buffers, *scratch, *shape)
        if last:
            self._program = Program()
        self._add_norm(f"{layer}.attention_norm", self._add_linear([f"{layer}.out"], mixed, width))
        up = self._add_linear([f"{layer}.up"], self._x, config.hidden)
        self._program.add(activations.gate, up, None, up, ROWS, config.hidden, True)
        self._add_norm(f"{layer}.norm", self._add_linear([f"{layer}.down"], up, width))

    def _run(self, batch: list[Tokens]) -> list[np.ndarray]:
        bounds = np.cumsum([0, *(len(ids) for ids, _ in batch)])
        self._bounds[: len(bounds) + 1] = len(batch), *bounds
        for (ids, segments), start in zip(batch, bounds, strict=False):
            if max(ids) >= len(self._words):
                raise damaged(self._bert.path, "its tokenizer has more tokens than its model")
            rows = self._x[start : start + len(ids)]
            np.add(self._words[ids], self._positions[: len(ids)], out=rows)
            rows += self._segments.take(segments, 0, mode="clip")
        self._body.run(int(bounds[-1]), self.threads)
        if self._first_only:
            self._x[: len(batch)] = self._x[bounds[:-1]]
            bounds = np.arange(len(bounds))
        self._program.run(int(bounds[-1]), self.threads)
        if not math.isfinite(self._x[: bounds[-1]].sum()):
            raise damaged(self._bert.path, "its weights are not finite")
        return np.split(self._x[: bounds[-1]].copy(), bounds[1:-1])

    def states(self, sequences: Sequence[Tokens]) -> Iterator[np.ndarray]:
        """Each one's last layer, [tokens, width]. It does not depend on the other sequences."""
        if not all(0 < len(ids) == len(segments) <= self.longest for ids, segments in sequences):
            raise ValueError(f"a sequence needs 1 to {self.longest} tokens")
        ends, first = np.cumsum([len(ids) for ids, _ in sequences]), 0
        while first < len(sequences):
            stop = int(ends.searchsorted(ends[first] - len(sequences[first][0]) + LONGEST, "right"))
            with self._lock:
                states = self._run(list(sequences[first:stop]))
            yield from states
            first = stop
