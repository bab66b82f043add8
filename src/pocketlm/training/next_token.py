"""The language-model objective."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..config.training import RunConfig
from ..data.batches import Windows
from ..kernels.constants import sent
from ..kernels.layout import Layout
from ..nn import Backbone
from .graphed import Graphed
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
        self._plain: dict[torch.Size, Layout] = {}
        graphed = run.training.cuda_graphs and device.type == "cuda"
        self._summed: Callable[..., Tensor] = Graphed(self._loss) if graphed else self._loss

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
        for part in self.ranks.parts(len(rows), self._config.accumulate):
            batch = [sent(array[part], self._device) for array in (inputs, rows[:, 1:], starts)]
            yield self._summed(model, *batch[: 2 + bool(starts[part].any())]) / self.step_tokens

    def _loss(self, model: Backbone, inputs: Tensor, targets: Tensor, starts: Tensor | None = None) -> Tensor:
        if inputs.shape not in self._plain:
            self._plain[inputs.shape] = Layout.plain(inputs.shape[0], inputs.shape[1], self._device)
        layout = self._plain[inputs.shape] if starts is None else Layout.packed(starts)
        return model.summed_loss(model.hidden(inputs, None, layout)[0], targets)
