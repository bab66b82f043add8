"""Token tasks with an endless supply of examples."""

from abc import abstractmethod

import numpy as np

from ..errors import PocketError
from .base import UNSCORED, Examples, Task

_TEST_ROWS = 500
_CURRICULUM_SHARE = 0.5  # of the run, over which the length grows


class _TokenTask(Task):
    def __init__(self, length: int, classes: int, symbols: int, shortest: int, curriculum: bool) -> None:
        if length < shortest:
            raise PocketError(f"length is {length}, and this task needs {shortest}: raise --length")
        self.length, self.classes, self._shortest = length, classes, shortest if curriculum else length
        self.model = {"vocab_size": symbols, "head": "class", "outputs": classes}
        self.defaults = {"width": 64, "layers": 2, "batch_size": 32, "learning_rate": 0.02}

    @abstractmethod
    def examples(self, random: np.random.Generator, count: int, length: int) -> Examples: ...

    def training_examples(self, random: np.random.Generator, count: int, progress: float) -> Examples:
        length = self._shortest * (self.length / self._shortest) ** min(1.0, progress / _CURRICULUM_SHARE)
        # In steps of eight, because each new shape costs the matrix library some set-up.
        return self.examples(random, count, min(self.length, 8 * int(np.ceil(length / 8))))

    def test_examples(self, random: np.random.Generator, length: int | None = None) -> Examples:
        return self.examples(random, _TEST_ROWS, length or self.length)


class Increment(_TokenTask):
    """5 9 2 -> 6 10 3. It needs no memory at all."""

    def __init__(self, length: int = 128, classes: int = 128) -> None:
        super().__init__(length, classes, classes, 2, False)

    def examples(self, random: np.random.Generator, count: int, length: int) -> Examples:
        tokens = random.integers(self.classes, size=(count, length))
        return Examples(tokens, (tokens + 1) % self.classes)


class Previous(Increment):
    """5 9 2 -> _ 5 9."""

    def examples(self, random: np.random.Generator, count: int, length: int) -> Examples:
        tokens = random.integers(self.classes, size=(count, length))
        return Examples(tokens, np.pad(tokens[:, :-1], [(0, 0), (1, 0)], constant_values=UNSCORED))


def _distinct(random: np.random.Generator, count: int, items: int, limit: int) -> np.ndarray:
    return random.random((count, limit)).argsort(1)[:, :items]


def _answered_at_the_end(tokens: np.ndarray, answers: np.ndarray) -> Examples:
    return Examples(
        tokens, np.pad(answers, [(0, 0), (tokens.shape[1] - answers.shape[1], 0)], constant_values=UNSCORED)
    )


class SelectiveCopying(_TokenTask):
    """. 5 . . 9 . ? ? -> 5 9. The items stand at random places, and no answer is ever an input."""

    def __init__(
        self, length: int = 128, classes: int = 32, items: int = 8, curriculum: bool = False
    ) -> None:
        super().__init__(length, classes, classes + 2, 2 * items, curriculum)
        self.defaults["mixer"] = "selective"
        self._items = items

    def examples(self, random: np.random.Generator, count: int, length: int) -> Examples:
        items, blank = self._items, self.classes
        tokens, content = np.full((count, length), blank), random.integers(self.classes, size=(count, items))
        np.put_along_axis(tokens, np.sort(_distinct(random, count, items, length - items)), content, 1)
        tokens[:, -items:] = blank + 1
        return _answered_at_the_end(tokens, content)


class Induction(_TokenTask):
    """. a 5 . c 9 . c a -> 9 5. Keys and values are separate symbols, and keys are asked for at random."""

    def __init__(
        self, length: int = 128, classes: int = 32, items: int = 8, curriculum: bool = False
    ) -> None:
        if items > classes:
            raise PocketError(
                f"{items} pairs need as many distinct keys, and there are {classes}: raise --classes"
            )
        super().__init__(length, classes, 2 * classes + 1, 3 * items, curriculum)
        self.defaults["mixer"] = "delta"
        self._items = items

    def examples(self, random: np.random.Generator, count: int, length: int) -> Examples:
        items, tokens = self._items, np.full((count, length), 2 * self.classes)
        keys = self.classes + _distinct(random, count, items, self.classes)
        values, asked = (random.integers(limit, size=(count, items)) for limit in (self.classes, items))
        places = np.sort(_distinct(random, count, items, length - 2 * items)) + np.arange(items)
        np.put_along_axis(tokens, places, keys, 1)
        np.put_along_axis(tokens, places + 1, values, 1)
        tokens[:, -items:] = np.take_along_axis(keys, asked, 1)
        return _answered_at_the_end(tokens, np.take_along_axis(values, asked, 1))
