"""Cap recurrence: the state in which each full window ended, and what a node receives of those before it."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..config.training import RunConfig
from ..data.trie import Trie

KEPT = 0.9  # of a cap's state, each time that it is computed
_CODES = 4093
_LEAVES_AT_ONCE = 2**16


class Caps:
    def __init__(self, trie: Trie, run: RunConfig, device: torch.device, boundary: int | None) -> None:
        self._trie, self._source, self._device = trie, run.training.predecessors, device
        self._cap = np.cumsum(trie.node_end == trie.depth, dtype=np.int32)  # of a node that is one, from 1
        self.states = torch.zeros(int(self._cap[-1]) + 1, run.model.width)  # row 0 stands for no cap
        self._pending: list[tuple[np.ndarray, Tensor]] = []
        leaves = np.arange(len(trie.leaf_length))
        paths = np.concatenate(
            [
                trie.nodes(leaves[at : at + _LEAVES_AT_ONCE], trie.depth).astype(np.int32)
                for at in leaves[::_LEAVES_AT_ONCE]
            ]
        )
        leaf = np.repeat(leaves, np.diff(trie.leaf_bounds))
        # For each offset, the cap that spells the tokens just before it, within its document.
        self._before = np.zeros(len(trie.stream) + trie.depth, np.int32)
        self._before[trie.offsets + trie.depth] = self._cap[paths[leaf, -1]] * (
            trie.leaf_length[leaf] > trie.depth
        )
        self._before[np.flatnonzero(trie.stream == boundary)] = 0
        self.shares = self._predecessor_shares(paths, leaf)
        codes = (2 * _CODES + run.model.vocab_size, run.model.width)
        self._codes = np.random.default_rng(run.training.seed).standard_normal(codes, np.float32)

    def _predecessor_shares(self, paths: np.ndarray, leaf: np.ndarray) -> sparse.csr_array:
        """[nodes, caps]; each row sums to one, or is empty."""
        trie, before = self._trie, self._before[self._trie.offsets]
        entered = (np.diff(paths, prepend=-1) != 0) & (np.arange(trie.depth) < trie.leaf_length[:, None] - 1)
        window, column = (entered[leaf] & (before > 0)[:, None]).nonzero()
        entries = (np.ones(len(window), np.float32), (paths[leaf[window], column], before[window]))
        counts = sparse.csr_array(entries, shape=(len(trie.node_key), len(self.states)))
        counts.data **= {"uniform": 0, "inverse": -1}.get(self._source, 1)
        counts.data /= np.repeat(counts.sum(1), np.diff(counts.indptr))
        return counts

    def for_nodes(self, nodes: np.ndarray) -> Tensor:
        distinct, inverse = np.unique(nodes, return_inverse=True)
        if self._source == "oracle":
            vectors = self._codes[2 * _CODES + self._trie.node_likeliest[distinct]]
        else:
            vectors = self.shares[distinct] @ self.states.numpy() * np.float32(self._source != "empty")
        if self._source == "random":
            codes = self._codes[distinct % _CODES] + self._codes[_CODES + distinct // _CODES % _CODES]
            vectors = codes * (np.linalg.norm(vectors, axis=1) / np.linalg.norm(codes, axis=1))[:, None]
        return torch.from_numpy(vectors[inverse.reshape(nodes.shape)]).to(self._device)

    def for_windows(self, offsets: np.ndarray) -> Tensor:
        """Each window's own predecessor, with no averaging."""
        return self.states[self._before[offsets], None].to(self._device)

    def record(self, nodes: np.ndarray, slots: np.ndarray, hidden: Tensor) -> None:
        self._pending.append((self._cap[nodes], hidden.detach().flatten(0, 1)[slots].float().cpu()))

    def update(self) -> None:
        """Once a step, so that slices see the same table. A cap recorded several times takes the mean."""
        if not self._pending:
            return
        (recorded, outputs), self._pending = zip(*self._pending, strict=True), []
        caps, inverse, copies = map(
            torch.from_numpy, np.unique(np.concatenate(recorded), return_inverse=True, return_counts=True)
        )
        sums = self.states.new_zeros(len(caps), self.states.shape[1]).index_add_(
            0, inverse, torch.cat(outputs)
        )
        self.states[caps] = self.states[caps].lerp(sums / copies[:, None], 1 - KEPT)
