"""From a prompt to a stream of text."""

import logging
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..config.model import ModelConfig
from ..data.tokenizer import Tokenizer
from .engine import Engine
from .sampling import Sampling

_BURST_SECONDS = 0.03  # compiled code runs about this long between two updates of the stream

log = logging.getLogger(__name__)


def _settled(text: str, stops: tuple[str, ...]) -> int:
    """How much of the text can no longer turn out to be the start of a stop string."""
    return min(
        (at for stop in stops for at in range(len(text)) if stop.startswith(text[at:])), default=len(text)
    )


class Generation:
    """Iterate over it for the text as it is made; `summary()` then describes the whole."""

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, config: ModelConfig, prompt: str, sampling: Sampling
    ) -> None:
        self._engine, self._tokenizer, self._sampling = engine, tokenizer, sampling
        self._context, self._bounded = config.context, not config.unbounded
        self._prompt = tokenizer.opened(tokenizer.encode(prompt)).tolist()
        if self._bounded:
            if len(self._prompt) > self._context + 1:
                log.warning(
                    "The prompt has %d tokens; the model reads the last %d.",
                    len(self._prompt) - 1,
                    self._context,
                )
            self._prompt = self._prompt[-self._context :]
        self._prefill_seconds = self._decode_seconds = 0.0
        self._decoded = 0
        self.token_ids: list[int] = []
        self.text = ""
        self.finish_reason = "length"
        self._pieces = self._stream()

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def _tokens(self) -> Iterator[int]:
        self._engine.prepare(self._sampling)
        random, window = np.random.default_rng(self._sampling.seed), list(self._prompt)
        made, burst = 0, 1
        while made < self._sampling.max_tokens:
            if self._bounded and len(window) > self._context:
                # The model never trained past its context, so it starts again from the later half.
                window = window[-(self._context + 1) // 2 :]
            room = self._context + 1 - len(window) if self._bounded else self._context
            count = min(burst, self._sampling.max_tokens - made, room)
            started = time.perf_counter()
            new = self._engine.extend(window, random.random(count), self._sampling)
            elapsed = time.perf_counter() - started
            if made:
                self._decode_seconds += elapsed
                self._decoded += len(new)
            else:
                self._prefill_seconds = elapsed
            made += len(new)
            burst = max(1, min(16 * burst, int(_BURST_SECONDS * len(new) / elapsed)))
            yield from new

    def _stream(self) -> Iterator[str]:
        decode, stops, held = self._tokenizer.streaming_decoder(), self._sampling.stop, ""
        for token in self._tokens():
            if token == self._tokenizer.end_of_text and not self._sampling.ignore_eos:
                self.finish_reason = "end_of_text"
                break
            self.token_ids.append(token)
            held += decode(token)
            if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
                held, self.finish_reason = held[: min(found)], "stop"
                break
            ready = _settled(held, stops)
            if ready:
                piece, held = held[:ready], held[ready:]
                self.text += piece
                yield piece
        if held:
            self.text += held
            yield held

    def summary(self) -> dict[str, Any]:
        """Finishes the generation first. The first new token counts as part of the prefill."""
        for _ in self:
            pass
        return {
            "text": self.text,
            "token_ids": self.token_ids,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(self._prompt),
            "prefill_tokens_per_second": len(self._prompt) / self._prefill_seconds
            if self._prefill_seconds
            else 0.0,
            "decode_tokens_per_second": self._decoded / self._decode_seconds if self._decoded else 0.0,
            "backend": self._engine.name,
        }
