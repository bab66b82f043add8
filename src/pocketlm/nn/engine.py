"""Scoring and stepping a backbone in PyTorch: on any device, with any mixer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from ..kernels import ops
from ..kernels.head_loss import rows_at_once
from ..kernels.layout import Layout
from ..kernels.merging import cheapest_rows, padded_matrix, side_by_side
from ..runtime.engine import Scores
from .backbone import Backbone, BackboneState
from .devices import thread_count
from .picking import last_targets, picked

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

    def score(self, windows: list[np.ndarray], counts: Sequence[int] | None = None) -> Scores:
        counts = [len(window) - 1 for window in windows] if counts is None else counts
        scores: Scores = []
        with self._evaluating():
            while (start := len(scores)) < len(windows):
                # Memory goes with the targets and with the distinct inputs, which are unknown until merged.
                sizes = np.cumsum(
                    [
                        count + len(window) / 8
                        for window, count in zip(windows[start:], counts[start:], strict=True)
                    ]
                )
                stop = start + max(1, int(sizes.searchsorted(_BATCH_TOKENS)))
                scores += self._score(windows[start:stop], counts[start:stop])
        return scores

    def _carried(self, earlier: list[np.ndarray]) -> torch.Tensor:
        """The state in which each ends, read a context at a time with the state of the one before."""
        context, weight = self._model.config.context, self._model.norm.weight
        carried = weight.new_zeros(len(earlier), 1, len(weight))
        for back in range((max(map(len, earlier)) - 1) // context * context, -1, -context):
            chosen = [row for row, tokens in enumerate(earlier) if len(tokens) > back]
            blocks = [earlier[row][: len(earlier[row]) - back][-context:] for row in chosen]
            rows = side_by_side(padded_matrix(blocks), self._device)
            hidden, _ = self._model.hidden(rows.tokens, None, rows.layout, carried[chosen])
            ends = hidden[range(len(blocks)), [len(block) - 1 for block in blocks]]
            carried[chosen, 0] = ends.to(carried) * self._model.get_buffer("injection.fill")
        return carried

    def _score(self, windows: list[np.ndarray], counts: Sequence[int]) -> Scores:
        config, carried = self._model.config, None
        if config.history:
            carried = self._carried([window[: -config.context - 1] for window in windows])
            windows = [window[-config.context - 1 :] for window in windows]
            rows = side_by_side(padded_matrix([window[:-1] for window in windows]), self._device)
        else:
            rows = cheapest_rows([window[:-1] for window in windows], config.pairs_a_token, self._device)
        slots, targets = last_targets(rows, windows, counts)
        hidden, wanted = picked(
            self._model.hidden(rows.tokens, None, rows.layout, carried)[0], slots, targets
        )
        size, losses, hits = rows_at_once(config.vocab_size, self._device), [], []
        for some, theirs in zip(hidden.split(size), wanted.split(size), strict=True):
            losses.append(ops.cross_entropy(logits := self._model.project(some), theirs))
            hits.append(logits.argmax(-1) == theirs)
        cut = (np.split(torch.cat(parts).cpu().numpy(), np.cumsum(counts))[:-1] for parts in (losses, hits))
        return list(zip(*cut, strict=True))

    def reset(self) -> None:
        self._state = None

    def feed(self, tokens: np.ndarray) -> np.ndarray:
        """Continue the sequence, and return the logits of the token after it."""
        inputs = torch.from_numpy(tokens).long().to(self._device)[None]
        if self._state and any(state is None for state in self._state.mixers):
            # A mixer that keeps no state reads everything again.
            inputs, self._state = torch.cat([self._inputs, inputs], 1), None
        self._inputs: torch.Tensor = inputs.clone()
        with self._evaluating():
            hidden, self._state = self._model.hidden(
                inputs, self._state, Layout.plain(1, inputs.shape[1], self._device)
            )
            return self._model.project(hidden[0, -1]).float().cpu().numpy()
