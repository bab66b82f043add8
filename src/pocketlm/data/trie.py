"""A radix trie over every window of a token stream, with counts.

A leaf is a distinct window: up to `depth` inputs, and one more token as the last target. A position is a
distinct prefix of inputs. A node is a chain of positions that ends at a choice of next tokens or at `depth`.
"""

from dataclasses import dataclass

import numpy as np

from ..errors import PocketError

MAX_DEPTH = 64
MAX_TOKENS = 2**26  # building takes some 200 bytes for each
NO_TOKEN = -1


@dataclass(frozen=True)
class Trie:
    """Leaves are in sorted order, and nodes in depth-first order. Tokens are looked up in the stream."""

    depth: int
    stream: np.ndarray
    offsets: np.ndarray  # every window's start, grouped by leaf
    leaf_bounds: np.ndarray  # [leaves + 1] into `offsets`
    leaf_length: np.ndarray  # tokens, the last target included
    leaf_shared: np.ndarray  # tokens in common with the leaf before
    node_key: np.ndarray  # its first leaf * depth + its first position's index in that leaf
    node_parent: np.ndarray
    node_end: np.ndarray  # the depth of its last position
    node_mass: np.ndarray  # the windows that reach it
    node_entropy: np.ndarray  # of the token after its last position, in nats
    node_likeliest: np.ndarray  # the commonest such token

    @property
    def positions(self) -> int:
        return int(
            (self.leaf_length - 1 - _shared_inputs(self.leaf_length, self.leaf_shared)).sum(dtype=np.int64)
        )

    @property
    def radix_nodes(self) -> int:
        """Without the few chains that the end of the text, or of a document, cuts short."""
        return int(((self.node_end == self.depth) | (self.node_entropy > 1e-9)).sum())

    @property
    def events(self) -> int:
        """The targets of all windows."""
        return int(np.diff(self.leaf_bounds) @ (self.leaf_length - 1).astype(np.int64))

    def tokens(self, leaves: np.ndarray, length: int) -> np.ndarray:
        """[leaves, length], with NO_TOKEN past a leaf's end."""
        places = self.offsets[self.leaf_bounds[leaves], None] + np.arange(length)
        inside = np.arange(length) < self.leaf_length[leaves, None]
        return np.where(inside, self.stream.take(places, mode="clip"), NO_TOKEN)

    def nodes(self, leaves: np.ndarray, length: int) -> np.ndarray:
        """[leaves, length]: each input's node. Skipped leaves must add no position within that length."""
        keys = leaves[:, None].astype(np.int64) * self.depth + np.arange(length)
        found = np.searchsorted(self.node_key, keys, "right") - 1
        # That holds for the positions which a leaf adds. It inherits the rest; the first looks them up.
        previous = np.maximum(leaves - 1, 0)
        inherited = np.minimum(
            self.leaf_shared[leaves], np.minimum(self.leaf_length[leaves], self.leaf_length[previous]) - 1
        )
        found[np.arange(length) < inherited[:, None]] = -1
        node = np.searchsorted(self.node_key, (int(leaves[0]) + 1) * self.depth) - 1
        while node >= 0:
            found[0, self.node_key[node] % self.depth : self.node_end[node]] = node
            node = self.node_parent[node]
        return np.maximum.accumulate(found)


def _shared_inputs(lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
    return np.minimum(shared, np.minimum(lengths, np.roll(lengths, 1)) - 1)


def _window_lengths(stream: np.ndarray, depth: int, boundary: int | None) -> np.ndarray:
    """A window ends at the stream's last token, or at the first boundary after its start."""
    starts = np.arange(len(stream) - 1)
    stops = np.append(np.flatnonzero(stream == boundary), len(stream) - 1)
    return np.minimum(stops[np.searchsorted(stops, starts, "right")] - starts + 1, depth + 1).astype(np.int8)


def _sorted_windows(stream: np.ndarray, lengths: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """The windows' starts in sorted order, and where each run of equal ones begins.

    Each round sorts by the ranks so far and by as many more tokens as fit beside them in 63 bits.
    """
    present = np.bincount(stream) > 0
    symbols, base = np.pad(np.cumsum(present, dtype=np.int32)[stream], (0, depth)), int(present.sum()) + 1
    keys, limit, column = np.zeros(len(lengths), np.int64), 1, 0
    while True:
        while column <= depth and limit * base < 2**63:
            keys *= base
            keys += symbols[column : column + len(keys)] * (lengths > column)
            limit, column = limit * base, column + 1
        order = np.argsort(keys).astype(np.int32)
        differs = np.diff(keys[order], prepend=-1) > 0
        if column > depth:
            return order, np.flatnonzero(differs).astype(np.int32)
        keys[order], limit = np.cumsum(differs), len(keys) + 1


def _shared_tokens(stream: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    shared, matching = np.zeros(len(starts), np.int8), np.arange(1, len(starts), dtype=np.int32)
    limits = np.minimum(lengths, np.roll(lengths, 1))
    for column in range(int(lengths.max())):
        matching = matching[limits[matching] > column]
        matching = matching[stream[starts[matching] + column] == stream[starts[matching - 1] + column]]
        shared[matching] += 1
    return shared


def _radix_nodes(
    stream: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    lengths: np.ndarray,
    shared: np.ndarray,
    depth: int,
) -> list[np.ndarray]:
    """One depth at a time. A leaf that has a position to itself is a straight chain, and drops out."""
    key, entropy = np.zeros(2 * len(starts), np.int64), np.zeros(2 * len(starts), np.float32)
    parent, end, mass, likeliest = np.zeros((4, len(key)), np.int32)
    inherited, leaves, made = _shared_inputs(lengths, shared), np.arange(len(starts), dtype=np.int32), 0
    owner, branched = np.full(len(starts), -1, np.int32), np.ones(len(starts), bool)
    for level in range(1, depth + 1):
        heads = inherited[leaves] < level
        first, position = leaves[heads], np.cumsum(heads, dtype=np.int32) - 1
        pairs = np.flatnonzero(heads | (shared[leaves] <= level))  # of a position and a next token
        tallies, runs = np.add.reduceat(counts[leaves], pairs), np.flatnonzero(heads[pairs])
        totals, node, opens = np.add.reduceat(tallies, runs), owner[heads], branched[heads]
        new = slice(made, made + int(opens.sum()))
        key[new], parent[new], mass[new] = (
            first[opens].astype(np.int64) * depth + level - 1,
            node[opens],
            totals[opens],
        )
        node[opens], made = np.arange(new.start, new.stop), new.stop
        entropy[node] = np.log(totals) - np.add.reduceat(tallies * np.log(tallies), runs) / totals
        ranked = tallies.astype(np.int64) << 32 | stream[starts[leaves[pairs]] + level]
        end[node], likeliest[node] = level, np.maximum.reduceat(ranked, runs) & 0xFFFFFFFF
        alone = np.diff(np.flatnonzero(heads), append=len(leaves)) == 1
        end[node[alone]] = last = lengths[first[alone]] - 1
        likeliest[node[alone]] = stream[starts[first[alone]] + last]
        going_on = ~alone[position] & (lengths[leaves] > level + 1)
        leaves, position = leaves[going_on], position[going_on]
        owner, branched = node[position], (np.diff(runs, append=len(pairs)) > 1)[position]
        if not len(leaves):
            break
    order = np.argsort(key[:made])
    rank = np.full(made + 1, -1, np.int32)
    rank[order] = np.arange(made)
    return [
        key[order],
        rank[parent[order]],
        end[order].astype(np.int8),
        mass[order],
        entropy[order],
        likeliest[order],
    ]


def build_trie(stream: np.ndarray, depth: int, boundary: int | None = None) -> Trie:
    """No window reads past a `boundary` token, though one may start with it or have it as its last target."""
    assert 1 <= depth <= MAX_DEPTH
    if not 2 <= len(stream) <= MAX_TOKENS:
        raise PocketError(f"a trie takes 2 to {MAX_TOKENS:,} tokens, not {len(stream):,}: set text_limit")
    lengths = _window_lengths(stream, depth, boundary)
    offsets, firsts = _sorted_windows(stream, lengths, depth)
    starts, bounds = offsets[firsts], np.append(firsts, np.int32(len(offsets)))
    lengths = lengths[starts]
    shared = _shared_tokens(stream, starts, lengths)
    nodes = _radix_nodes(stream, starts, np.diff(bounds), lengths, shared, depth)
    return Trie(depth, stream, offsets, bounds, lengths, shared, *nodes)
