"""What the lab trains on, a text or a task, and how one run on it is measured."""

import functools
import hashlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config.mixers import added_mixers
from ..config.overrides import MODEL_KEYS, build_run, run_settings
from ..config.training import RunConfig, TrainingConfig
from ..data.batches import token_stream
from ..data.corpus import read_corpus
from ..data.records import Prompted
from ..data.split import hold_out, sample
from ..data.tokenizer import Tokenizer
from ..data.tokenizer_kinds import make_tokenizer
from ..errors import DivergedError, PocketError
from ..evaluation.diagnostics import diagnose
from ..evaluation.kneser_ney import KneserNey
from ..evaluation.overlap import overlap
from ..evaluation.rolling import RollingText
from ..formats.folder import save_folder
from ..formats.packed import packed_tensors
from ..nn import Backbone
from ..nn.devices import choose_device
from ..nn.engine import TorchEngine
from ..nn.weights import stored_of, ternary_arrays, to_arrays
from ..tasks.base import TaskObjective, predict
from ..tasks.catalogue import make_task, refuse_text_settings, task_run
from ..training import plan
from ..training.loop import Objective, Trainer
from ..training.machine import Machine, check_memory, training_environment
from ..training.training_text import TrainingText
from .matching import matched, parameter_count
from .memory import peak_bytes
from .record import Record

OPTIMIZERS = ("muon", "adamw", "rmsprop")
_CURVE_POINTS = 10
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


@torch.no_grad()
def _check_causal(model: Backbone) -> None:
    """A new mixer that sees one token ahead would win every comparison. Untrained, it may not show."""
    config, device = model.config, model.norm.weight.device
    added = [name for name in config.mixer if name in added_mixers()]
    if not added or config.pooling != "none" or config.context < 2:
        return
    features, same = config.input_features, (config.context + 1) // 2
    inputs = (
        torch.randn(2, config.context, features)
        if features
        else torch.randint(config.vocab_size, (2, config.context))
    )
    inputs[1, :same] = inputs[0, :same]
    first, second = model.eval()(inputs.to(device))[0][:, :same]
    if (first - second).abs().max() > 0.02 * first.std():
        raise PocketError(f"outputs depend on later tokens, so {added[0]} is not causal: mend it")


def _model_bytes(model: Backbone) -> int:
    """The weights as they would ship: packed if ternary."""
    tensors = (
        packed_tensors(ternary_arrays(model))[0] if model.config.ternary else to_arrays(model.state_dict())
    )
    return sum(tensor.nbytes for tensor in tensors.values())


class Problem(ABC):
    def __init__(self, threads: int | None, device: str, advance: Callable[[float], None]) -> None:
        self._threads, self._device, self._advance = threads, choose_device(device), advance

    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def automatic(self, arms: list[Record]) -> dict[str, Record]:
        """For each optimiser, the settings that all arms get wherever they name none."""

    @abstractmethod
    def yardsticks(self, settings: Record) -> Record:
        """The metric, and what to hold its values against."""

    @abstractmethod
    def _config(self, settings: Record) -> RunConfig: ...

    @abstractmethod
    def _objective(self, settings: Record, run: RunConfig) -> Objective: ...

    @abstractmethod
    def _scores(self, trainer: Trainer, settings: Record, split: str) -> dict[str, float]:
        """The metric comes first."""

    def _curve_value(self, trainer: Trainer, settings: Record, training_loss: float) -> float:
        return training_loss

    def _diagnostics(self, model: Backbone, settings: Record) -> Record:
        return {}

    def _save(self, model: Backbone, settings: Record, folder: Path) -> None:
        raise NotImplementedError

    def resolved(self, settings: Record) -> Record:
        run = self._config(settings)
        check_memory(run, Machine.for_run(run.training, self._device))
        return run_settings(run)

    def with_parameters_of(self, first: Record, settings: Record, width_is_free: bool) -> Record:
        step = plan.common_size([settings | {"any.heads": 8}], 1, 1)["width"] if width_is_free else None
        target = parameter_count(self._config(first).model)
        return matched(settings, target, step, lambda changed: self._config(changed).model)

    def run(self, settings: Record, split: str, model_folder: Path | None) -> Record:
        run = self._config(settings)
        with training_environment(self._threads):
            machine = Machine.for_run(run.training, self._device, self._threads)
            check_memory(run, machine)
            torch.manual_seed(run.training.seed)
            trainer = Trainer(Backbone(run.model), self._objective(settings, run), run.training, machine)
            memory = peak_bytes(
                trainer.rehearse
            )  # it copies the weights and the optimiser, so they count too
            curve, train_loss = self._train(trainer, settings)
            _check_causal(trainer.model)
            scores = self._scores(trainer, settings, split)
            threads = torch.get_num_threads()
        value = next(iter(scores.values()))
        if not math.isfinite(value):
            raise DivergedError(f"the score became {value}; lower learning_rate")
        if model_folder:
            self._save(trainer.model, settings, model_folder)
        result = {
            "value": value,
            **trainer.summary(),
            "tokens": trainer.position.tokens,
            "epochs": trainer.epochs(),
        }
        result |= {"memory_bytes": memory, "model_bytes": _model_bytes(trainer.model), "threads": threads}
        scores = {key: value for key, value in scores.items() if math.isfinite(value)} | {
            "train_loss": train_loss
        }
        measured = {
            "scores": scores,
            "curve": curve,
            "diagnostics": self._diagnostics(trainer.model, settings),
        }
        return {"settings": run_settings(run), "result": result} | measured

    def _train(self, trainer: Trainer, settings: Record) -> tuple[dict[str, list[float]], float]:
        """The learning curve, and the mean loss of a token over its last stretch."""
        curve: dict[str, list[float]] = {"steps": [], "tokens": [], "seconds": [], "value": []}
        nats, train_loss, reported, marks = 0.0, 0.0, 0.0, 0
        for position in trainer.steps():
            nats += position.loss * trainer.objective.step_tokens
            progress = 1.0 if trainer.finished() else trainer.progress()
            if int(progress * _CURVE_POINTS) > marks:
                train_loss = nats / (position.tokens - (curve["tokens"] or [0])[-1])
                value = self._curve_value(trainer, settings, train_loss)
                if not math.isfinite(value):
                    raise DivergedError(
                        f"the loss became {value} at step {position.steps}; lower learning_rate"
                    )
                point = (position.steps, position.tokens, round(position.seconds, 3), float(f"{value:.5g}"))
                for column, figure in zip(curve.values(), point, strict=True):
                    column.append(figure)
                nats, marks = 0.0, int(progress * _CURVE_POINTS)
            if time.monotonic() - reported > 0.25:
                reported = time.monotonic()
                self._advance(progress)
        return curve, train_loss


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
        automatic = {}
        for name, planner in planners.items():
            chosen = planner.settings(tokenizer, limit, self._text(tokenizer, limit))
            chosen |= vocabulary | plan.common_size(arms, chosen["width"], chosen["layers"])
            # The pattern follows each arm's depth, and a run spends its whole budget.
            left_out = {*common, "mixer", "max_epochs", "keep_best"}
            automatic[name] = {key: value for key, value in chosen.items() if key not in left_out}
        return automatic

    def yardsticks(self, settings: Record) -> Record:
        run, tokenizer = self._config(settings), self._tokenizer(settings)
        seen = sample(self._train_text, run.training.text_limit)
        floor = KneserNey(sample(seen, _FLOOR_CHARACTERS), tokenizer)
        splits = {
            split: {
                "references": {
                    "Kneser-Ney": self._rolling(split, tokenizer, run.model.context)
                    .likelihood(floor)
                    .bits_per_byte
                },
                "overlap": overlap(self._train_text, documents),
            }
            for split, documents in self._held_out.items()
        }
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


class TaskProblem(Problem):
    def __init__(self, source: Record, *arguments: Any) -> None:
        super().__init__(*arguments)
        data = {"data": Path(source["data"][0])} if source["data"] else {}
        encoding = {"encoding": source["encoding"]} if source["encoding"] else {}
        self._task = make_task(source["task"], source["task_options"] | data | encoding)

    def fingerprint(self) -> str:
        examples = self._task.training_examples(np.random.default_rng(0), 64, 1.0)
        parts = (*examples, *self._task.test_examples(np.random.default_rng(0)))
        return hashlib.sha256(b"".join(np.ascontiguousarray(part).tobytes() for part in parts)).hexdigest()

    def automatic(self, arms: list[Record]) -> dict[str, Record]:
        for arm in arms:
            refuse_text_settings(arm)
        defaults = self._task.defaults
        size = plan.common_size(arms, defaults["width"], defaults["layers"])
        return dict.fromkeys(OPTIMIZERS, size | {"max_epochs": None})

    def yardsticks(self, settings: Record) -> Record:
        test = self._task.test_examples(np.random.default_rng([settings.get("seed", 0), 1]))
        baselines = self._task.baselines(test)
        metric, *others = scores = self._task.scores(test, test.targets, baselines)
        references = {
            key.replace("_", " "): scores[key] for key in others if key == "chance" or metric in key
        }
        return {"metric": metric, "curve": "training loss", "valid": {"references": references}}

    def _config(self, settings: Record) -> RunConfig:
        return task_run(self._task, settings)

    def _objective(self, settings: Record, run: RunConfig) -> Objective:
        return TaskObjective(self._task, run, self._device)

    def _scores(self, trainer: Trainer, settings: Record, split: str) -> dict[str, float]:
        test = self._task.test_examples(np.random.default_rng([trainer.config.seed, 1]))
        return self._task.scores(test, predict(trainer.model, test, trainer.machine), {})


def open_problem(
    source: Record, threads: int | None, device: str, advance: Callable[[float], None]
) -> Problem:
    return (TaskProblem if source.get("task") else TextProblem)(source, threads, device, advance)
