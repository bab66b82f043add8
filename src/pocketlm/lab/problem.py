"""What the lab trains on, a text or a task, and how one run on it is measured."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import torch

from ..config.overrides import run_settings
from ..config.training import RunConfig
from ..errors import DivergedError
from ..formats.packed import packed_tensors
from ..nn import Backbone
from ..nn.devices import choose_device
from ..nn.weights import ternary_arrays, to_arrays
from ..training import plan
from ..training.loop import Objective, Trainer
from ..training.machine import Machine, check_memory, training_environment
from .matching import matched, parameter_count
from .memory import peak_bytes
from .record import Record

OPTIMIZERS = ("muon", "adamw", "rmsprop")
_CURVE_POINTS = 10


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
            # A rehearsal copies the weights and the optimiser's state, so they count too.
            memory = peak_bytes(trainer.rehearse)
            curve, train_loss = self._train(trainer, settings)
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
        scores = {key: value for key, value in scores.items() if math.isfinite(value)}
        scores["train_loss"] = train_loss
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
