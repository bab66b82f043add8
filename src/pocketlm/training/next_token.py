"""The language-model objective."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..config.training import RunConfig
from ..data.batches import Windows
from ..kernels import ops
from ..kernels.layout import Layout
from ..nn import Backbone
from .loop import Objective, Position

_SHORT_ROW = 128


class NextToken(Objective):
    def __init__(
        self,
        stream: np.ndarray,
        end_of_text: int,
        run: RunConfig,
        device: torch.device,
        start: int | None = None,
    ) -> None:
        """The token between two documents is the end of one, and is read as the `start` of the next."""
        self._start = end_of_text if start is None else start
        self._windows = Windows(stream, run.training.seed)
        self._end_of_text = end_of_text
        self._device = device
        self._config, self._context = run.training, run.model.context
        self.step_tokens = run.training.batch_size * self._context
        self.epoch_tokens = len(self._windows)
        self.rehearsal_points = (1.0, 0.0) if self._row_length(0.0) < self._context else (1.0,)
        self._plain: dict[int, Layout] = {}

    def _row_length(self, progress: float) -> int:
        """Short rows attend faster and mix more places into a batch; the full context comes last."""
        length = self._context
        while progress < self._config.short_rows and length % 2 == 0 and length // 2 >= _SHORT_ROW:
            length //= 2
        return length

    def losses(self, model: Backbone, position: Position, progress: float) -> Iterator[Tensor]:
        length = self._row_length(progress)
        rows = self._windows.rows(position.tokens, self.step_tokens // length, length)
        inputs, starts = rows[:, :-1].copy(), rows[:, :-1] == self._end_of_text
        inputs[starts] = self._start
        if self._config.token_dropout:
            random = np.random.default_rng([self._config.seed, position.steps])
            replaced = (random.random(inputs.shape) < self._config.token_dropout) & ~starts
            inputs[replaced] = random.choice(inputs.ravel(), replaced.sum())
        logits, _ = model(torch.from_numpy(inputs).to(self._device), None, self._layout(starts))
        yield ops.cross_entropy(logits, torch.from_numpy(rows[:, 1:]).to(self._device)).mean()

    def _layout(self, starts: np.ndarray) -> Layout:
        batch, time = starts.shape
        if starts.any():
            return Layout.packed(torch.from_numpy(starts).to(self._device))
        if time not in self._plain:
            self._plain[time] = Layout.plain(batch, time, self._device)
        return self._plain[time]
