"""How the next token is chosen."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from ..config.base import Settings


class Sampling(Settings):
    max_tokens: NonNegativeInt = 256
    temperature: NonNegativeFloat = 0.8  # 0 is greedy
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0  # 0 keeps every token
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: NonNegativeInt | None = None
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    ignore_eos: bool = False


class Tape:
    """The tokens of the current sequence, and what the sampling kernel needs to append to them."""

    def __init__(self, context: int, classes: int, position: np.ndarray) -> None:
        self.position = position  # tokens that the model has seen
        self.tokens = np.zeros(context + 1, np.int64)
        self.draws = np.zeros(context + 1, np.float32)
        self.stop = np.zeros(1, np.int64)
        self._weights = np.zeros(classes, np.float32)

    def write(self, window: np.ndarray, draws: np.ndarray | tuple[()] = ()) -> int:
        """Put tokens after those already seen, then the draws for their continuation. Returns their end."""
        start = int(self.position[0])
        stop = start + len(window)
        fits = start < stop <= len(self.tokens) - len(draws)
        if not fits or window.min() < 0 or window.max() >= len(self._weights):
            raise ValueError("a window must fit the context and hold only ids of the vocabulary")
        self.tokens[start:stop], self.draws[stop : stop + len(draws)] = window, draws
        return stop

    def sample_arguments(self, logits: np.ndarray, sampling: Sampling, end_token: int) -> tuple[Any, ...]:
        buffers = (logits, self._weights, self.draws, self.tokens, self.position, self.stop)
        options = (min(sampling.temperature, 1e30), sampling.top_k, sampling.top_p)
        return (*buffers, len(self._weights), *options, -1 if sampling.ignore_eos else end_token)
