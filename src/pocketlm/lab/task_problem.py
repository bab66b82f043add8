"""Runs on a task."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from ..config.training import RunConfig
from ..tasks.base import TaskObjective, predict
from ..tasks.catalogue import make_task, refuse_text_settings, task_run
from ..training import plan
from ..training.loop import Objective, Trainer
from .problem import OPTIMIZERS, Problem
from .record import Record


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
