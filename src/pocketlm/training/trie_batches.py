"""Windows of a trie as model input, and their count-weighted loss."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.trie import NO_TOKEN
from ..kernels.merging import Rows, merged, side_by_side
from ..nn import Backbone
from ..nn.picking import picked_losses

_ROW = 96  # tokens: attention costs more in longer rows, and repeated ancestors in shorter ones


class TrieBatch(NamedTuple):
    rows: Rows
    targets: np.ndarray  # [windows, depth]; NO_TOKEN past a window's end


def trie_batch(windows: np.ndarray, device: torch.device, merge: bool = True) -> TrieBatch:
    """`windows` are sorted, hold a last target each, and are padded with NO_TOKEN."""
    inputs = np.where(windows[:, 1:] == NO_TOKEN, NO_TOKEN, windows[:, :-1])
    rows = merged(inputs, max(_ROW, 4 * inputs.shape[1]), device) if merge else side_by_side(inputs, device)
    return TrieBatch(rows, windows[:, 1:])


def weighted_loss(model: Backbone, hidden: Tensor, batch: TrieBatch, weights: np.ndarray) -> Tensor:
    """The sum of the targets' losses times their weights. Each position and target is computed once."""
    counted = ((batch.targets != NO_TOKEN) & (weights > 0)).T
    slots, targets = batch.rows.slots.T[counted], batch.targets.T[counted]
    distinct = np.flatnonzero(np.diff(slots, prepend=-1) | np.diff(targets, prepend=-1))
    losses, _ = picked_losses(model, hidden, slots[distinct], targets[distinct])
    summed = np.add.reduceat(np.broadcast_to(weights, counted.T.shape).T[counted], distinct)
    return (losses * torch.from_numpy(summed).to(losses)).sum()
