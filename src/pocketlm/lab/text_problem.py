"""Runs on a text: its splits, its tokenizers, its automatic settings and its floor."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ..config.overrides import MODEL_KEYS, build_run
from ..config.training import RunConfig, TrainingConfig
from ..data.batches import token_stream
from ..data.corpus import read_corpus
from ..data.records import Prompted
from ..data.split import hold_out, sample
from ..data.tokenizer import Tokenizer
from ..data.tokenizer_kinds import make_tokenizer
from ..errors import PocketError
from ..evaluation.diagnostics import diagnose
from ..evaluation.kneser_ney import KneserNey
from ..evaluation.overlap import overlap
from ..evaluation.rolling import RollingText
from ..formats.folder import save_folder
from ..nn import Backbone
from ..nn.engine import TorchEngine
from ..nn.weights import stored_of, to_arrays
from ..training import plan
from ..training.loop import Objective, Trainer
from ..training.machine import Machine, training_environment
from ..training.training_text import TrainingText
from .problem import OPTIMIZERS, Problem
from .record import Record

_CURVE_CHARACTERS, _CURVE_PIECE = 4096, 1024
_FLOOR_CHARACTERS = 2**24  # counting takes some 50 bytes for each


def _valid_fraction(characters: int) -> float:
    """More than `train` holds out, because here the score is the product."""
    return min(max(0.05 * characters, 8192), 0.1 * characters, 65_536) / characters


def _common(arms: list[Record]) -> Record:
    """The settings that all arms agree on, but for those of single mixers."""
    keys = {*MODEL_KEYS, *TrainingConfig.model_fields}
    return {
        key: value
        for key, value in arms[0].items()
        if key in keys and all(key in arm and arm[key] == value for arm in arms)
    }


class TextProblem(Problem):
    def __init__(self, source: Record, *arguments: Any) -> None:
        super().__init__(*arguments)
        reading = (source["valid_fraction"], source["split"], source["text_field"], source["encoding"])
        self._corpus = corpus = read_corpus(source["data"], source["valid"], *reading, _valid_fraction)
        self._train_text, self._held_out = corpus.train, {"valid": corpus.valid}
        if source["test"] and source["valid"]:
            self._held_out["valid"], self._held_out["test"] = hold_out(corpus.valid, 0.5)
        elif source["test"]:
            share = sum(map(len, corpus.valid)) / sum(map(len, corpus.train))
            self._train_text, self._held_out["test"] = hold_out(corpus.train, min(share, 0.5))
        valid = self._held_out["valid"]
        pieces = [text[at : at + _CURVE_PIECE] for text in valid for at in range(0, len(text), _CURVE_PIECE)]
        pieces = valid if isinstance(valid[0], Prompted) else pieces
        self._curve_text = pieces[:: -(-sum(map(len, valid)) // _CURVE_CHARACTERS)]
        self._made = functools.cache(lambda kind, size: make_tokenizer(kind, self._train_text, size))
        self._text = functools.lru_cache(8)(
            lambda tokenizer, limit: TrainingText(self._train_text, tokenizer, limit)
        )
        self._floor = functools.lru_cache(1)(
            lambda tokenizer, limit: KneserNey(
                sample(sample(self._train_text, limit), _FLOOR_CHARACTERS), tokenizer
            )
        )
        self._rolling = functools.lru_cache(16)(
            lambda split, *cutting: RollingText(self._held_out.get(split, self._curve_text), *cutting)
        )

    def fingerprint(self) -> str:
        return self._corpus.fingerprint()

    def _tokenizer(self, settings: Record) -> Tokenizer:
        asked = plan.draft(settings)
        size = asked.model.vocab_size if "vocab_size" in settings else 2**15
        return self._made(asked.training.tokenizer, size)

    def automatic(self, arms: list[Record]) -> dict[str, Record]:
        drafts, common = [plan.draft(arm) for arm in arms], _common(arms)
        if any(draft.training.keep_best for draft in drafts):
            raise PocketError("keep_best would pick weights by the text that scores them: leave it out")
        with training_environment(self._threads):
            machine = Machine.for_run(drafts[0].training, self._device, self._threads)
            speed = plan.measure_speed(machine, bool(common.get("ternary"))) if common.get("time") else None
        planners = {
            name: plan.Planner(common | {"optimizer": name}, self._train_text, speed, fine_tuning=False)
            for name in OPTIMIZERS
        }
        vocabulary = {"vocab_size": planners["muon"].vocab_size()}
        tokenizer = self._tokenizer(vocabulary | arms[0])
        limit = planners["muon"].text_limit(tokenizer)
        with ThreadPoolExecutor(1) as pool:  # NumPy lets go of the interpreter
            pool.submit(self._floor, tokenizer, limit)
            text = self._text(tokenizer, limit)
        automatic = {}
        for name, planner in planners.items():
            chosen = planner.settings(tokenizer, limit, text)
            chosen |= vocabulary | plan.common_size(arms, chosen["width"], chosen["layers"])
            # The pattern follows each arm's depth, and a run spends its whole budget.
            left_out = {*common, "mixer", "max_epochs", "keep_best"}
            automatic[name] = {key: value for key, value in chosen.items() if key not in left_out}
        return automatic

    def yardsticks(self, settings: Record) -> Record:
        run, tokenizer = self._config(settings), self._tokenizer(settings)
        floor, splits = self._floor(tokenizer, run.training.text_limit), {}
        self._floor.cache_clear()
        for split, held_out in self._held_out.items():
            share = overlap(self._train_text, held_out)
            likelihood = self._rolling(split, tokenizer, run.model.context, 0).likelihood(floor)
            splits[split] = {"references": {"Kneser-Ney": likelihood.bits_per_byte}, "overlap": share}
        return {"metric": "bits_per_byte", "curve": "bits per byte on a part of the validation text"} | splits

    def _config(self, settings: Record) -> RunConfig:
        tokenizer = self._tokenizer(settings)
        run = build_run(plan.shaped(settings) | {"vocab_size": len(tokenizer)})
        self._text(tokenizer, run.training.text_limit).check(run)
        return run

    def _objective(self, settings: Record, run: RunConfig) -> Objective:
        return self._text(self._tokenizer(settings), run.training.text_limit).objective(run, self._device)

    def _scores(self, trainer: Trainer, settings: Record, split: str) -> dict[str, float]:
        config, engine = trainer.model.config, TorchEngine(trainer.model, fused=trainer.machine.fused)
        cut = functools.partial(self._rolling, split, self._tokenizer(settings), config.context)
        scores = cut(config.history).likelihood(engine).summary()
        if config.history and split != "curve":
            scores["bits_per_byte_carrying_nothing"] = cut(0).likelihood(engine).bits_per_byte
        return scores

    def _curve_value(self, trainer: Trainer, settings: Record, training_loss: float) -> float:
        return self._scores(trainer, settings, "curve")["bits_per_byte"]

    def _diagnostics(self, model: Backbone, settings: Record) -> Record:
        def window_of(length: int) -> np.ndarray:
            return token_stream(self._held_out["valid"], self._tokenizer(settings))[:length]

        return diagnose(stored_of(model), window_of)

    def _save(self, model: Backbone, settings: Record, folder: Path) -> None:
        save_folder(folder, model.config, self._tokenizer(settings), to_arrays(model.state_dict()))
