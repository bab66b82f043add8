"""Training on a corpus trie, one subtree a step."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..config.training import RunConfig
from ..data.batches import Shuffled
from ..data.trie import NO_TOKEN, Trie
from ..nn import Backbone
from .caps import KEPT, Caps
from .loop import Objective, Position
from .trie_batches import row_length, trie_batch, weighted_loss

_NODE_WEIGHTS: dict[str, Callable[..., np.ndarray]] = {
    "mass": np.asarray,
    "sqrt": np.sqrt,
    "log": np.log1p,
    "uniform": np.ones_like,
}


def units(trie: Trie, partition_depth: int) -> np.ndarray:
    """Rows of first leaf, last leaf + 1, and the least and greatest depth whose targets the unit trains.

    Each position at the partition depth anchors its subtree. Each one above it is a unit of its own.
    """
    if not partition_depth:
        return np.array([[0, len(trie.leaf_length), 1, trie.depth]])
    found = []
    for depth in range(1, partition_depth + 1):
        starts = np.flatnonzero(trie.leaf_shared < depth)
        stops = np.append(starts[1:], len(trie.leaf_shared))
        deepest = depth if depth < partition_depth else trie.depth
        table = np.stack(np.broadcast_arrays(starts, stops, depth, deepest), 1)
        found.append(table[np.maximum.reduceat(trie.leaf_length, starts) > depth])
    return np.concatenate(found)


class Subtrees(Objective):
    """A unit is cut into slices, whose gradients add up exactly because the loss is linear in the counts."""

    def __init__(self, trie: Trie, run: RunConfig, device: torch.device, boundary: int | None = None) -> None:
        self._trie, self._config, self._device = trie, run.training, device
        self._row = row_length(run, device)
        self._units = units(trie, run.training.partition_depth)
        self._order = Shuffled(len(self._units), run.training.seed)
        self._largest_entropy, self.epoch_tokens = math.log(run.model.vocab_size), trie.events
        self._caps = None if run.model.injection == "none" else Caps(trie, run, device, boundary)

    def state(self) -> dict[str, Tensor]:
        return {"caps": self._caps.states} if self._caps else {}

    def _emphasis(self, nodes: np.ndarray) -> np.ndarray:
        """What each event weighs, where plain counts give each 1."""
        mass = self._trie.node_mass[nodes].astype(float)
        at_end = self._trie.node_end[nodes] == np.arange(nodes.shape[1]) + 1
        entropy = self._trie.node_entropy[nodes] * at_end / self._largest_entropy
        return (
            _NODE_WEIGHTS[self._config.node_weight](mass) / mass * (1 + self._config.entropy_weight * entropy)
        )

    def _slice_loss(
        self, model: Backbone, leaves: np.ndarray, counts: np.ndarray, low: int, high: int
    ) -> Tensor:
        trie, config = self._trie, self._config
        windows = trie.tokens(leaves, high + 1)
        weights = counts[:, None] * (np.arange(high) >= low - 1) / self.step_tokens
        if not config.needs_nodes and not self._caps:
            batch = trie_batch(windows, self._row, self._device)
            return weighted_loss(
                model, model.hidden(batch.rows.tokens, None, batch.rows.layout)[0], batch, weights
            )
        nodes, offsets = trie.nodes(leaves, high), None
        weights = weights * self._emphasis(nodes)
        if config.predecessors == "occurrence" and self._caps:
            each = np.repeat(np.arange(len(leaves)), counts)
            offsets = trie.offsets[
                (trie.leaf_bounds[leaves] - np.cumsum(counts) + counts)[each] + np.arange(len(each))
            ]
            windows, nodes, weights = windows[each], nodes[each], (weights / counts[:, None])[each]
        batch = trie_batch(windows, self._row if offsets is None else None, self._device)
        real, edge = batch.targets != NO_TOKEN, np.zeros(batch.rows.tokens.shape, np.int64)
        edge.ravel()[batch.rows.slots[real]] = nodes[real]
        layout = batch.rows.layout
        if offsets is None:
            edges = torch.from_numpy(edge).to(self._device)
            layout = dataclasses.replace(layout, edge=edges, ancestor_gradient=config.ancestor_gradient)
        carried = None
        if self._caps:
            carried = self._caps.for_nodes(edge) if offsets is None else self._caps.for_windows(offsets)
        hidden, _ = model.hidden(batch.rows.tokens, None, layout, carried)
        if self._caps and high == trie.depth:
            self._caps.record(nodes[real[:, -1], -1], batch.rows.slots[real[:, -1], -1], hidden)
        return weighted_loss(model, hidden, batch, weights)

    def losses(self, model: Backbone, position: Position, progress: float) -> Iterator[Tensor]:
        trie, (first, stop, low, high) = self._trie, self._units[self._order[position.steps]].tolist()
        # Leaves that differ only below the unit count as one.
        leaves = first + np.flatnonzero(trie.leaf_shared[first:stop] <= high)
        counts = np.diff(trie.leaf_bounds[np.append(leaves, stop)])
        depths = np.minimum(trie.leaf_length[leaves] - 1, high).astype(np.int64)
        leaves, counts, depths = (part[depths >= low] for part in (leaves, counts, depths))
        self.step_tokens = int(counts @ (depths - low + 1))
        apart = self._caps and self._config.predecessors == "occurrence"
        filled = np.cumsum(counts * high if apart else (depths - trie.leaf_shared[leaves]).clip(min=1))
        slices = -(-int(filled[-1]) // self._config.slice_positions)
        cuts = np.unique(np.searchsorted(filled, np.arange(slices + 1) * filled[-1] / slices, "right"))
        for start, end in zip([0, *cuts], cuts, strict=False):
            if start < end:
                yield self._slice_loss(model, leaves[start:end], counts[start:end], low, high)
                if progress >= 1:
                    break  # a rehearsal needs only one
        if self._caps:
            self._caps.update()
            model.get_buffer("injection.fill").fill_(1 - KEPT ** (position.steps // len(self._units)))
