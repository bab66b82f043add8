"""The objective for prompt and completion records."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..config.training import RunConfig
from ..data.batches import Shuffled
from ..kernels.merging import Rows, cheapest_rows
from ..nn import Backbone
from ..nn.picking import last_targets, picked
from .loop import Objective, Position

Window = tuple[np.ndarray, int]  # tokens, and how many at their end are targets


class Completions(Objective):
    """The mean loss of a batch's completion tokens. Token dropout spares prompts, which stay shared."""

    def __init__(self, windows: list[Window], run: RunConfig, device: torch.device) -> None:
        self._windows, self._config, self._device = windows, run.training, device
        self._pairs_a_token, self._order = run.model.pairs_a_token, Shuffled(len(windows), run.training.seed)
        self.epoch_tokens = sum(len(window) - 1 for window, _ in windows)

    def _laid_out(self, inputs: list[np.ndarray]) -> Rows:
        return cheapest_rows(inputs, self._pairs_a_token, self._device)

    def losses(self, model: Backbone, position: Position, progress: float) -> Iterator[Tensor]:
        first, size = position.steps * self._config.batch_size, self._config.batch_size
        windows, counts = zip(*(self._windows[self._order[first + row]] for row in range(size)), strict=True)
        inputs = [window[:-1].copy() for window in windows]
        self.step_tokens = sum(map(len, inputs))
        if self._config.token_dropout:
            random, pool = np.random.default_rng([self._config.seed, position.steps]), np.concatenate(inputs)
            for tokens, count in zip(inputs, counts, strict=True):
                replaced = np.flatnonzero(random.random(count - 1) < self._config.token_dropout)
                tokens[-1 - replaced] = random.choice(pool, len(replaced))
        for part in self.ranks.parts(size, self._config.accumulate):
            rows = self._laid_out(inputs[part])
            hidden, _ = model.hidden(rows.tokens, None, rows.layout)
            summed = model.summed_loss(*picked(hidden, *last_targets(rows, windows[part], counts[part])))
            yield summed / sum(counts)
