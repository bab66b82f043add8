"""A backbone whose head reads the mean of a sequence: an embedder or a reranker."""

import threading
from collections.abc import Sequence

import numpy as np

from ..errors import PocketError
from ..formats.stored import StoredModel
from ..threads import usable_threads
from .body import add_body
from .builder import CHUNK, Builder


class PooledModel:
    def __init__(self, stored: StoredModel, threads: int | None) -> None:
        self.config, self.tokenizer = config, _ = stored.config, stored.tokenizer
        if uncompiled := config.uncompiled:
            raise PocketError(f"mixer {uncompiled[0]} has no compiled step: use built-in mixers for search")
        self._builder = builder = Builder(stored, usable_threads(threads))
        self._tokens, self._lock = np.zeros(config.context, np.int64), threading.Lock()
        self._hidden = add_body(builder, self._tokens)[0]
        builder.matrix("head.weight", config.outputs or 1, config.width)
        self._head = stored.as_float("head.weight"), builder.tensor("head.bias", config.outputs or 1)

    def _mean(self, tokens: np.ndarray) -> np.ndarray:
        builder, summed = self._builder, np.zeros(self.config.width, np.float32)
        if not 0 <= tokens.min() <= tokens.max() < self.config.vocab_size:
            raise ValueError("a token is not in the vocabulary")
        builder.reset()
        self._tokens[: len(tokens)] = tokens
        for at in range(0, len(tokens), CHUNK):
            rows = min(CHUNK, len(tokens) - at)
            builder.program.run(rows, builder.threads_for(rows))
            summed += self._hidden[:rows].sum(0)
        return summed / len(tokens)

    def outputs(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        with self._lock:
            out = (
                np.einsum("ti,oi->to", [self._mean(tokens) for tokens in sequences], self._head[0])
                + self._head[1]
            )
        if self.config.head != "embedding":
            return out
        points = out.reshape(len(out), self.config.spheres, -1)
        lengths = np.linalg.norm(points, axis=-1, keepdims=True).clip(1e-12) * self.config.spheres**0.5
        return (points / lengths).reshape(out.shape)
