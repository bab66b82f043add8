"""Windows of a trie as model input, and their count-weighted loss."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config.training import RunConfig
from ..data.trie import NO_TOKEN
from ..kernels import ops
from ..kernels.merging import Rows, merged, side_by_side
from ..nn import Backbone

# Each row repeats its first window's ancestors, so long ones waste less, unless they cost their square.
_SHORT_ROW, _LONG_ROW = 96, 512


class TrieBatch(NamedTuple):
    rows: Rows
    targets: np.ndarray  # [windows, depth]; NO_TOKEN past a window's end


def row_length(run: RunConfig, device: torch.device) -> int:
    """Only the CPU's plain attention kernel follows paths; the others score all pairs in a row."""
    model, training = run.model, run.training
    attention = model.mixer_settings.get("attention", {})
    fused = (
        device.type == "cpu"
        and training.kernels == "auto"
        and attention.get("heads") == attention.get("kv_heads")
    )
    plain = training.ancestor_gradient == "exact" and model.injection != "slot" and "h4" not in model.mixer
    return _LONG_ROW if fused and plain else max(_SHORT_ROW, 4 * model.context)


def trie_batch(windows: np.ndarray, row: int | None, device: torch.device) -> TrieBatch:
    """`windows` are sorted, hold a last target each, and end in NO_TOKEN. No `row` length, no merging."""
    inputs = np.where(windows[:, 1:] == NO_TOKEN, NO_TOKEN, windows[:, :-1])
    rows = merged(inputs, row, device) if row else side_by_side(inputs, device)
    return TrieBatch(rows, windows[:, 1:])


def weighted_loss(model: Backbone, hidden: Tensor, batch: TrieBatch, weights: np.ndarray) -> Tensor:
    """The sum of the targets' losses times their weights.

    A position's whole weight goes to one of its targets. The others' losses differ from that by logits alone.
    """
    logits, counted = model.project(hidden).flatten(0, 1), ((batch.targets != NO_TOKEN) & (weights > 0)).T
    slots, targets = batch.rows.slots.T[counted], batch.targets.T[counted]
    distinct = np.flatnonzero(np.diff(slots, prepend=-1) | np.diff(targets, prepend=-1))
    weights = np.add.reduceat(np.broadcast_to(weights, counted.T.shape).T[counted], distinct)
    slots, targets, chosen = slots[distinct], targets[distinct], np.full(len(logits), -1)
    chosen[slots] = targets
    losses = ops.cross_entropy(logits, torch.from_numpy(chosen).to(logits.device))

    other = targets != chosen[slots]
    owed = np.bincount(slots[other], weights[other])
    forks = np.flatnonzero(owed)
    cells = np.append(forks, slots[other]) * logits.shape[1] + np.append(chosen[forks], targets[other])
    picked = logits.flatten().index_select(0, torch.from_numpy(cells).to(logits.device))
    factors = np.concatenate([np.bincount(slots, weights, len(logits)), owed[forks], -weights[other]])
    return (torch.cat([losses, picked.to(losses)]) * torch.from_numpy(factors).to(losses)).sum()
