"""Run what only knows straight sequences over a layout that branches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .layout import Layout


class _Batch(NamedTuple):
    """Straight runs of tokens as padded rows."""

    tokens: Tensor  # [runs, time] into the flattened tokens
    layout: Layout
    parents: Tensor  # for each run, the one in the batch before that it continues


def _flat_forest(layout: Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each flattened token: its parent or -1, its number of children, and whether it is no padding."""
    parent, (batch, time) = layout.parent.cpu().numpy(), layout.parent.shape
    flat = np.where(parent >= 0, parent + time * np.arange(batch)[:, None], -1).ravel()
    real = (np.arange(time) <= layout.last.cpu().numpy()[:, None]).ravel()
    return flat, np.bincount(flat[flat >= 0], minlength=len(flat)), real


def _batch(index: np.ndarray, lengths: np.ndarray, parents: np.ndarray, device: torch.device) -> _Batch:
    layout = Layout.padded(torch.from_numpy(lengths).to(device), index.shape[1])
    return _Batch(torch.from_numpy(index).to(device), layout, torch.from_numpy(parents).to(device))


def _generations(layout: Layout) -> tuple[list[_Batch], Tensor, Tensor]:
    """Chains between forks, by the forks above them. Then where each token and each row's state ends up."""
    parent, children, real = _flat_forest(layout)
    begins = (parent < 0) | (children[parent] > 1)
    starts, chain = np.flatnonzero(begins), np.cumsum(begins) - 1
    lengths = np.diff(starts, append=len(parent))
    above = np.where(parent[starts] < 0, -1, chain[parent[starts]])
    place, number = np.zeros(len(parent), np.int64), np.zeros(len(starts), np.int64)
    batches: list[_Batch] = []
    chosen, tokens, chains, before = np.flatnonzero((above < 0) & real[starts]), 0, 0, 0
    while len(chosen):
        columns = np.arange(lengths[chosen].max())
        index, inside = starts[chosen, None] + columns, columns < lengths[chosen, None]
        place[index[inside]] = tokens + np.flatnonzero(inside)
        batches.append(
            _batch(index * inside, lengths[chosen], number[above[chosen]] - before, layout.parent.device)
        )
        number[chosen] = chains + np.arange(len(chosen))
        tokens, before, chains = tokens + index.size, chains, chains + len(chosen)
        chosen = np.flatnonzero(np.isin(above, chosen))
    last = number[chain].reshape(layout.parent.shape)[np.arange(len(layout.last)), layout.last.cpu().numpy()]
    return batches, torch.from_numpy(place).to(layout.last), torch.from_numpy(last).to(layout.last)


def _gathered(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)


def forked(
    scan: Callable[..., tuple[Tensor, Tensor]], layout: Layout, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """`scan(*inputs, state, layout)` on each chain once, from the state in which its parent ended."""
    batches, place, last = layout.remembered(_generations)
    outputs, states = [], list[Tensor]()
    for batch in batches:
        entering = states[-1].index_select(0, batch.parents) if states else None
        output, state = scan(*(_gathered(x, batch.tokens) for x in inputs), entering, batch.layout)
        outputs.append(output.flatten(0, 1))
        states.append(state)
    return torch.cat(outputs).index_select(0, place).unflatten(0, layout.parent.shape), torch.cat(states)[
        last
    ]


def _paths(layout: Layout) -> tuple[_Batch, Tensor]:
    """A row from the root to each leaf, and for each token one place that holds it."""
    parent, children, real = _flat_forest(layout)
    tokens, depth = np.flatnonzero((children == 0) & real), layout.depth.cpu().numpy().ravel()
    lengths, rows = depth[tokens] + 1, np.arange(len(tokens))
    index, place = np.zeros((len(tokens), lengths.max()), np.int64), np.zeros(len(parent), np.int64)
    while len(tokens):
        index[rows, depth[tokens]], place[tokens] = tokens, rows * index.shape[1] + depth[tokens]
        rows, tokens = rows[parent[tokens] >= 0], parent[tokens][parent[tokens] >= 0]
    return _batch(index, lengths, lengths[:0], layout.parent.device), torch.from_numpy(place).to(layout.last)


def unmerged(mixer: Callable[..., tuple[Tensor, Any]], x: Tensor, layout: Layout) -> tuple[Tensor, None]:
    """Right for any mixer, at the price of mixing a shared prefix again for each of its leaves."""
    batch, place = layout.remembered(_paths)
    output, _ = mixer(_gathered(x, batch.tokens), None, batch.layout)
    return _gathered(output, place.view(layout.parent.shape)), None
