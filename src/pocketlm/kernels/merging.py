"""Lay sequences out in rows, with each shared prefix once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..data.trie import NO_TOKEN
from .layout import NO_PARENT, Layout

_ALIGNMENT = 16  # of a row's length: each new shape costs the matrix library some set-up
_MUST_SAVE = 0.1


class Rows(NamedTuple):
    tokens: torch.Tensor  # [rows, time]
    layout: Layout
    slots: (
        np.ndarray
    )  # [sequences, length]: each input's index in the flattened rows; meaningless past its end


def shared_lengths(inputs: np.ndarray) -> np.ndarray:
    """How many tokens each sequence has in common with the one before."""
    differs = np.ones((len(inputs), inputs.shape[1] + 1), bool)
    differs[1:, :-1] = (inputs[1:] != inputs[:-1]) | (inputs[1:] == NO_TOKEN)
    return differs.argmax(1)


def _row_starts(lengths: np.ndarray, shared: np.ndarray, capacity: int) -> tuple[list[int], int]:
    """Each row takes sequences while they fit, and has its first one whole. Also returns the longest row."""
    added, starts, longest = np.cumsum(lengths - shared), [0], 0
    while (first := starts[-1]) < len(lengths):
        before = added[first] - lengths[first]
        starts.append(int(added.searchsorted(before + capacity, "right")))
        longest = max(longest, int(added[starts[-1] - 1] - before))
    return starts[:-1], -(-longest // _ALIGNMENT) * _ALIGNMENT


def padded_matrix(sequences: Sequence[np.ndarray]) -> np.ndarray:
    inputs = np.full((len(sequences), max(map(len, sequences))), NO_TOKEN, np.int32)
    for row, sequence in zip(inputs, sequences, strict=True):
        row[: len(sequence)] = sequence
    return inputs


def side_by_side(inputs: np.ndarray, device: torch.device) -> Rows:
    """A row for each sequence. Mixers are causal, so padding on the right changes nothing before it."""
    count, length = inputs.shape
    tokens = torch.from_numpy(inputs.clip(min=0)).long().to(device)
    return Rows(tokens, Layout.plain(count, length, device), np.arange(count * length).reshape(count, length))


def merged(inputs: np.ndarray, capacity: int, device: torch.device) -> Rows:
    """`inputs` are sorted, and padded with NO_TOKEN. `capacity` is at least their length."""
    real, columns, shared = inputs != NO_TOKEN, np.arange(inputs.shape[1]), shared_lengths(inputs)
    lengths = real.sum(1)
    starts, time = _row_starts(lengths, shared, capacity)
    shared[starts] = 0
    row = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(inputs)))
    filled = np.cumsum(lengths - shared)
    filled -= (filled - lengths)[starts][row]  # within the row, after each sequence
    added = real & (columns >= shared[:, None])
    slots = np.maximum.accumulate(np.where(added, (row * time + filled - lengths)[:, None] + columns, 0))
    tokens, parent, depth, end = planes = np.zeros((4, len(starts) * time), np.int64)
    parent[:], end[:] = NO_PARENT, np.arange(len(end)) % time + 1
    own, (sequence, column) = slots[added], added.nonzero()
    tokens[own], depth[own] = inputs[added], column
    parent[own] = np.where(column > 0, slots[sequence, column - 1] % time, NO_PARENT)
    # A subtree ends with the last sequence that passes through it.
    closing = real & (columns >= np.append(shared[1:], 0)[:, None])
    end[slots[closing]] = filled[closing.nonzero()[0]]
    last = torch.from_numpy(filled[np.array([*starts[1:], len(inputs)]) - 1] - 1).to(device)
    token_rows, parents, depths, ends = torch.from_numpy(planes).to(device).view(4, -1, time)
    return Rows(token_rows, Layout.branching(parents, depths, ends, last), slots)


def cheapest_rows(sequences: Sequence[np.ndarray], pairs_a_token: float, device: torch.device) -> Rows:
    """Merged if that pays. Attention over so many pairs of tokens costs as much as the rest of one token."""
    lengths = np.array([len(sequence) for sequence in sequences])
    inputs = padded_matrix(sequences)
    order = sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes())
    shared, (count, length) = shared_lengths(inputs[order]), inputs.shape

    def cost(rows: int, time: int) -> float:
        return rows * time * (1 + time / 2 / pairs_a_token)

    least, budget = int((lengths[order] - shared).sum()), (1 - _MUST_SAVE) * cost(count, length)
    best = None
    if least * cost(1, length) < budget * length:
        for rows in sorted({round(1.4**power) for power in range(24) if 1.4**power <= count}):
            capacity = max(length, -(-least // rows) + (rows > 1) * (int(shared.max()) + length // 2))
            starts, time = _row_starts(lengths[order], shared, capacity)
            if cost(len(starts), time) < budget:
                best, budget = capacity, cost(len(starts), time)
            elif best and cost(len(starts), time) > 1.2 * budget:
                break
    if best is None:
        return side_by_side(inputs, device)
    found = merged(inputs[order], best, device)
    return found._replace(slots=found.slots[np.argsort(order)])
