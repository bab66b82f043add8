"""Training rows, cut from one stream of tokens in an order that depends only on the seed."""

import numpy as np

from .tokenizer import Tokenizer


def token_stream(documents: list[str], tokenizer: Tokenizer) -> np.ndarray:
    """The documents in order, each preceded by the end-of-text token, and one more at the end."""
    separator = np.array([tokenizer.end_of_text], np.int32)
    return np.concatenate(
        [separator, *(part for ids in tokenizer.encode_all(documents) for part in (ids, separator))]
    )


class Shuffled:
    """An endless sequence of the numbers below `count`, in a new order each time round."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, self._seed, self._epoch = count, seed, -1

    def __getitem__(self, index: int) -> int:
        epoch, place = divmod(index, self._count)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self._seed, epoch]).permutation(self._count)
        return int(self._order[place])


class Windows:
    """Each epoch cuts the stream, as a ring, at a new offset, and visits every piece once."""

    def __init__(self, stream: np.ndarray, seed: int) -> None:
        self._ring, self._seed = stream[:-1], seed  # the last token is the first again
        self._current: tuple[tuple[int, int], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self._ring)

    def _starts(self, epoch: int, length: int) -> np.ndarray:
        if self._current is None or self._current[0] != (epoch, length):
            random = np.random.default_rng([self._seed, epoch, length])
            order = random.permutation(self._count(length))
            self._current = ((epoch, length), order * length + random.integers(len(self)))
        return self._current[1]

    def _count(self, length: int) -> int:
        return -(-len(self) // length)

    def rows(self, tokens_seen: int, count: int, length: int) -> np.ndarray:
        """[count, length + 1]: inputs, and one more token so that the last has a target."""
        first = tokens_seen // length
        epochs, places = np.divmod(np.arange(first, first + count), self._count(length))
        starts = np.concatenate(
            [
                self._starts(epoch, length)[places[epochs == epoch]]
                for epoch in range(epochs[0], epochs[-1] + 1)
            ]
        )
        return self._ring.take(starts[:, None] + np.arange(length + 1), mode="wrap").astype(np.int64)
