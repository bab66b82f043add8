"""Scoring and stepping a backbone in PyTorch: on any device, with any mixer."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ..kernels import ops
from ..kernels.layout import Layout
from .backbone import Backbone, BackboneState
from .devices import thread_count

_BATCH_TOKENS = 4096


class TorchEngine:
    def __init__(self, model: Backbone, threads: int | None = None, fused: bool = False) -> None:
        """One short job would not repay compiling float32 variants of the `fused` kernels."""
        self._threads, self._fused = threads, fused
        self._model, self._device = model, model.norm.weight.device
        self._state: BackboneState | None = None
        self.name = f"torch/{self._device.type}"

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self._model.training
        try:
            with torch.no_grad(), ops.fused_kernels(self._fused), thread_count(self._threads):
                self._model.eval()
                yield
        finally:
            self._model.train(was_training)

    def score(self, windows: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        rows = max(1, _BATCH_TOKENS // max(map(len, windows)))
        with self._evaluating():
            return [
                scored
                for at in range(0, len(windows), rows)
                for scored in self._score(windows[at : at + rows])
            ]

    def _score(self, windows: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        # Mixers are causal, so padding on the right changes nothing before it.
        padded = torch.nn.utils.rnn.pad_sequence(
            [torch.from_numpy(w).long() for w in windows], batch_first=True
        )
        tokens = padded.to(self._device)
        logits, _ = self._model(tokens[:, :-1])
        losses = ops.cross_entropy(logits, tokens[:, 1:]).cpu().numpy()
        hits = (logits.argmax(-1) == tokens[:, 1:]).cpu().numpy()
        return [(losses[row, : len(w) - 1], hits[row, : len(w) - 1]) for row, w in enumerate(windows)]

    def reset(self) -> None:
        self._state = None

    def feed(self, tokens: np.ndarray) -> np.ndarray:
        """Continue the sequence, and return the logits of the token after it."""
        inputs = torch.from_numpy(tokens).long().to(self._device)[None]
        with self._evaluating():
            hidden, self._state = self._model.hidden(
                inputs, self._state, Layout.plain(1, len(tokens), self._device)
            )
            return self._model.project(hidden[0, -1]).float().cpu().numpy()
