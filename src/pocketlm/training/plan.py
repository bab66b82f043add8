"""Automatic settings, from the budget, the corpus and the machine. docs/training.md explains the rules."""

import dataclasses
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..config.model import ModelConfig
from ..config.overrides import build_run
from ..config.training import RunConfig
from ..data.split import sample
from ..data.tokenizer import Tokenizer
from ..errors import PocketError
from ..nn import Backbone
from ..text import utf8
from .loop import Trainer
from .machine import Machine
from .next_token import NextToken
from .ranks import Ranks
from .training_text import TrainingText

# Widths and depths, each with about twice the weights of the last.
SIZES = [
    (32, 2),
    (64, 2),
    (96, 2),
    (96, 3),
    (128, 3),
    (128, 6),
    (192, 6),
    (256, 6),
    (384, 6),
    (512, 8),
    (768, 9),
    (1024, 12),
]
MAX_EPOCHS = 30
_WEIGHTS_A_TOKEN = 10  # at most, for each token of the corpus
_TOKEN_OVERHEAD = 165_000  # the rest of a token's cost, as a number of weights that cost the same
_BYTES_A_TOKEN = 3  # a guess, for use before there is a tokenizer
_ALWAYS_READ = 4_000_000  # characters; tokenizing them takes a second or two
_LONGEST_RECORD = 4096  # tokens that an automatic context stretches to
_ON_A_TRIE = {"context": 16, "batch_size": 128, "dropout": 0.0, "token_dropout": 0.0}
_ADJUSTABLE = ("vocab_size", "context", "text_limit")

log = logging.getLogger(__name__)


def _clipped(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _power_of_two(value: float) -> int:
    return 2 ** round(math.log2(max(value, 1)))


def _pattern(given: dict[str, Any]) -> tuple[str, ...]:
    return ModelConfig.parse({"mixer": given["mixer"]}).mixer if "mixer" in given else ()


def common_size(arms: Sequence[dict[str, Any]], width: int, layers: int) -> dict[str, int]:
    """The nearest width and depth that suit every arm's heads and pattern."""
    period = math.lcm(*(len(_pattern(given)) or 1 for given in arms))
    counts = [
        value
        for given in arms
        for key, value in given.items()
        if key.endswith("heads") and isinstance(value, int) and value > 0
    ]
    multiple = 2 * math.lcm(*counts)
    return {"width": -(-width // multiple) * multiple, "layers": max(period, layers - layers % period)}


def shaped(given: dict[str, Any], width: int = 128, layers: int = 3) -> dict[str, Any]:
    """The given settings, with a width, depth and pattern that suit them wherever they name none."""
    settings, pattern = common_size([given], width, layers) | given, _pattern(given)
    layers = ModelConfig.parse({"layers": settings["layers"]}).layers
    if layers < len(pattern):
        raise PocketError(
            f"the pattern {','.join(pattern)} needs {len(pattern)} layers, not {layers}: raise layers"
        )
    return {"mixer": ("conv", "conv", "attention")[-min(layers, 3 if layers % 3 == 0 else 2) :]} | settings


def draft(given: dict[str, Any]) -> RunConfig:
    """The given settings in a run of arbitrary size, to check them before any work."""
    return build_run(shaped(given))


def asked(given: dict[str, Any]) -> dict[str, Any]:
    """The given values of the settings that the size of the text or the budget may change."""
    return {key: given[key] for key in _ADJUSTABLE if key in given}


def _cost(model: ModelConfig) -> float:
    return model.rough_parameters + _TOKEN_OVERHEAD


def measure_speed(machine: Machine, ternary: bool) -> float:
    """The cost that this machine gets through in a second, from a few steps of a reference model."""
    (width, layers), batch = ((128, 3), 8) if machine.device.type == "cpu" else ((384, 6), 64)
    run = build_run(
        shaped({"steps": 6, "vocab_size": 1024, "batch_size": batch, "ternary": ternary}, width, layers)
    )
    stream = np.random.default_rng(0).integers(1, run.model.vocab_size, 2**16)
    eager = dataclasses.replace(machine, compiled=False, ranks=Ranks(), gpu_kernels=set())
    torch.manual_seed(0)
    trainer = Trainer(Backbone(run.model), NextToken(stream, 0, run, machine.device), run.training, eager)
    trainer.rehearse()
    # The last steps count: by then the number of threads has settled.
    times = [time.perf_counter(), *(time.perf_counter() for _ in trainer.steps())]
    return _cost(run.model) * trainer.objective.step_tokens / float(np.median(np.diff(times)[-3:]))


def _common_characters(documents: list[str]) -> int:
    """How many characters beyond ASCII it takes to cover nearly all of the text."""
    text = "".join(sample(documents, 200_000))
    counts = np.sort([count for character, count in Counter(text).items() if not character.isascii()])
    return int((counts.cumsum() > 0.03 * len(text)).sum())


class Planner:
    def __init__(
        self,
        given: dict[str, Any],
        documents: list[str],
        speed: float | None,
        fine_tuning: bool,
        whole: float = 1,
    ) -> None:
        """`speed` comes from `measure_speed`. Other budgets than time have none.

        The corpus is `whole` times as large as the documents.
        """
        given = given if given.get("schedule", "windows") == "windows" else _ON_A_TRIE | given
        self._given, self._documents, self._speed, self._fine_tuning = given, documents, speed, fine_tuning
        drafted = draft(given)
        self._model, self._training = drafted.model, drafted.training
        self._bytes, self._whole = whole * sum(len(utf8(document)) for document in documents), whole

    def _step_tokens(self, total: float | None = None) -> float:
        if "batch_size" in self._given:
            return self._training.batch_size * self._model.context
        return 2048 if total is None else _clipped(1.8 * math.sqrt(total), 512, 32_768)

    def _affordable_tokens(self, model: ModelConfig) -> float:
        if self._training.steps:
            return self._training.steps * self._step_tokens()
        if self._training.tokens:
            return self._training.tokens
        assert self._training.time and self._speed
        return self._training.time * self._speed / _cost(model)

    def _size(self, corpus_tokens: float) -> tuple[int, int]:
        """The largest model that the budget can train and the corpus can fill."""

        def fits(width: int, layers: int) -> bool:
            weights = ModelConfig(width=width, layers=layers, vocab_size=1).rough_parameters
            tokens = self._affordable_tokens(ModelConfig(width=width, layers=layers, vocab_size=12 * width))
            wanted = 2 * weights * (weights / 500_000) ** 0.35
            return tokens >= wanted and weights <= _WEIGHTS_A_TOKEN * corpus_tokens

        return max((size for size in SIZES if fits(*size)), default=SIZES[0])

    def vocab_size(self) -> int:
        """A larger vocabulary reads more text a step, but rare tokens need text and the head time."""
        if "vocab_size" in self._given:
            return self._model.vocab_size
        if self._training.tokenizer == "char":
            return 2**15
        width, _ = self._size(self._bytes / _BYTES_A_TOKEN)
        merges = min(0.075 * self._bytes**0.7, 22 * width * max(1, width / 256)) + _common_characters(
            self._documents
        )
        return min(2**15, 64 * math.ceil((256 + merges) / 64))

    def text_limit(self, tokenizer: Tokenizer) -> int | None:
        """Tokenizing much more than the budget can read once would only delay the start."""
        if "text_limit" in self._given:
            return self._training.text_limit
        some = sample(self._documents, 100_000)
        characters_a_token = sum(map(len, some)) / sum(map(len, tokenizer.encode_all(some)))
        # By the budget's own size and not the given one, so that two shapes see the same text.
        width, layers = self._size(math.inf)
        readable = self._affordable_tokens(ModelConfig(width=width, layers=layers, vocab_size=len(tokenizer)))
        limit = max(_ALWAYS_READ, round(2 * readable * characters_a_token))
        return limit if limit < self._whole * sum(map(len, self._documents)) else None

    def _rows(self, size: tuple[int, int], model: ModelConfig, corpus_tokens: int) -> dict[str, Any]:
        """Under a budget of steps these ignore the given shape, so that two shapes see the same batches."""
        total = min(self._affordable_tokens(model), MAX_EPOCHS * corpus_tokens)
        step_tokens = min(
            self._step_tokens(None if self._training.steps else total), max(256, corpus_tokens / 16)
        )
        context = min(
            128 if size[0] < 96 else 256 if size[0] < 128 else 512, _power_of_two(corpus_tokens / 32)
        )
        if "context" in self._given or "batch_size" in self._given:
            context = model.context
        if context >= corpus_tokens:
            log.warning(
                "The text has %d tokens, so the context is %d, not %d.",
                corpus_tokens,
                corpus_tokens - 1,
                context,
            )
            context = max(1, corpus_tokens - 1)
        rows = {
            "context": context,
            "batch_size": max(self._training.accumulate, round(step_tokens / context)),
        }
        return rows | {"short_rows": 0.0 if "batch_size" in self._given else 0.6}

    def _optimisation(self, run: RunConfig, corpus_tokens: int) -> dict[str, Any]:
        model, step_tokens = run.model, run.training.batch_size * run.model.context
        steps = (
            self._training.steps
            or min(self._affordable_tokens(model), MAX_EPOCHS * corpus_tokens) / step_tokens
        )
        epochs, length = steps * step_tokens / corpus_tokens, max(1.0, steps / 1000)
        muon = self._training.optimizer == "muon"
        rate = (0.02 if muon else 0.004 * (128 / model.width) ** 0.5) / length**0.25
        rate *= (1.5 if model.ternary else 1) * (0.15 if self._fine_tuning else 1)
        rate = self._training.learning_rate if "learning_rate" in self._given else rate
        # Decay makes the weights forget a batch at about the time it comes round again.
        memory = 1.2 * min(corpus_tokens / step_tokens, steps / 2)
        decay = 0.0 if self._fine_tuning else min(1 / (rate * memory), 0.05 + 0.05 * epochs, 1.0)
        repeats = math.log(max(epochs, 1))
        return {
            "learning_rate": rate,
            "adam_rate_scale": min(1.0, (128 / model.width) ** 0.5) / (1.5 if model.ternary else 1),
            "momentum": _clipped(1 - 0.2 / length**0.5, 0.8, 0.95),
            "warmup": 0.01 if muon and not self._fine_tuning else 0.05,
            "clip": None if muon else 1.0,
            "weight_decay": decay,
            "embedding_decay": decay * _clipped(0.3 * (repeats - 1), 0, 0.4),
            "token_dropout": _clipped(0.05 * (repeats - 0.4), 0, 0.16),
            "dropout": _clipped(0.08 * (repeats - 1.8), 0, 0.15),
        }

    def settings(self, tokenizer: Tokenizer, text_limit: int | None, text: TrainingText) -> dict[str, Any]:
        """The given settings and the automatic ones. Sizes that follow from the width are left to do so."""
        if not (lengths := text.record_lengths):
            return self.for_stream(tokenizer, text_limit, text.tokens)
        context = self._given.get("context", min(_LONGEST_RECORD, 32 * math.ceil(max(lengths) / 32)))
        typical = (
            {"batch_size": 16}
            | self._given
            | {"context": min(context, max(1, text.tokens // len(lengths) - 1))}
        )
        planner = Planner(typical, self._documents, self._speed, self._fine_tuning)
        return planner.for_stream(tokenizer, text_limit, text.tokens) | {"context": context}

    def for_stream(self, tokenizer: Tokenizer, text_limit: int | None, corpus_tokens: int) -> dict[str, Any]:
        size = self._size(corpus_tokens)
        settings = shaped(self._given, *size) | {"vocab_size": len(tokenizer), "text_limit": text_limit}
        rows = self._rows(size, build_run(settings).model, corpus_tokens)
        settings = rows | settings | {"context": rows["context"]}
        chosen = self._optimisation(build_run(settings), corpus_tokens)
        rounded = {key: value and float(f"{value:.3g}") for key, value in chosen.items()}
        guards = {"max_epochs": MAX_EPOCHS, "keep_best": True} if self._training.time else {}
        return rounded | guards | settings
