"""Training on random windows of a corpus trie, merged, in samples that grow as the gradient gets noisier."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..config.training import RunConfig
from ..data.trie import NO_TOKEN, Trie
from ..nn import Backbone
from .loop import Objective, Position
from .trie_batches import row_length, trie_batch, weighted_loss

# The size settles where the halves of a sample disagree on one step in five.
_GROWTH, _SHRINKAGE, _LARGEST = 1.02, 0.995, 16


def _gradient(model: Backbone) -> Tensor:
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


class FreshSamples(Objective):
    def __init__(self, trie: Trie, run: RunConfig, device: torch.device) -> None:
        self._trie, self._config, self._device = trie, run.training, device
        self._row = row_length(run, device)
        self._multiple, self.epoch_tokens = torch.ones(()), trie.events  # of batch_size

    def state(self) -> dict[str, Tensor]:
        return {"multiple": self._multiple}

    def losses(self, model: Backbone, position: Position, progress: float) -> Iterator[Tensor]:
        trie, random = self._trie, np.random.default_rng([self._config.seed, position.steps])
        half = max(1, self._config.batch_size // 2) * round(4 * float(self._multiple)) // 4
        drawn = np.sort(random.integers(len(trie.offsets), size=(2, half), dtype=np.int32))
        halves = [
            trie.tokens(np.searchsorted(trie.leaf_bounds, part, "right") - 1, trie.depth + 1)
            for part in drawn
        ]
        self.step_tokens, sums = sum(int((windows[:, 1:] != NO_TOKEN).sum()) for windows in halves), []
        for windows in halves:
            batch = trie_batch(windows, self._row, self._device)
            hidden, _ = model.hidden(batch.rows.tokens, None, batch.rows.layout)
            yield weighted_loss(model, hidden, batch, np.full((1, 1), 1 / self.step_tokens))
            sums.append(_gradient(model))
        agree = (sums[0] * (sums[1] - sums[0])).sum() > 0
        self._multiple.mul_(_SHRINKAGE if agree else _GROWTH).clamp_(1, _LARGEST)
