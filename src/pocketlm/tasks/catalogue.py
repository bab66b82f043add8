"""The tasks by name, and the settings that each is trained with."""

import inspect
from collections.abc import Mapping
from typing import Any

from ..config.base import suggestion
from ..config.model import ModelConfig
from ..config.overrides import build_run, has_budget, over_defaults
from ..config.training import RunConfig
from ..errors import PocketError
from . import forecast, mnist, synthetic
from .base import Task

TASKS: dict[str, Any] = {
    "increment": synthetic.Increment,
    "previous": synthetic.Previous,
    "selective-copying": synthetic.SelectiveCopying,
    "induction": synthetic.Induction,
    "permuted-mnist": mnist.PermutedMnist,
    "forecast": forecast.Sinusoids,
}
DEFAULT_SECONDS = 30.0
_SET_BY_THE_TASK = frozenset(
    {
        "vocab_size",
        "context",
        "tokenizer",
        "tied",
        "valid_fraction",
        "text_limit",
        "short_rows",
        "token_dropout",
        "keep_best",
        "split",
        "schedule",
        "stream",
        "accumulate",
        "cuda_graphs",
    }
)
_MAX_SIZE = 2**16


def refuse_text_settings(given: Mapping[str, Any]) -> None:
    if fixed := _SET_BY_THE_TASK.intersection(given):
        raise PocketError(
            f"setting {min(fixed)} does not apply to a task: leave it out, or set its length or classes"
        )


def make_task(name: str, options: dict[str, Any]) -> Task:
    if name not in TASKS:
        raise PocketError(
            f"unknown task {name!r}{suggestion(name, list(TASKS))}; choose from {', '.join(TASKS)}"
        )
    kind = forecast.Series if name == "forecast" and "data" in options else TASKS[name]
    for key, value in options.items():
        if key not in inspect.signature(kind).parameters:
            raise PocketError(f"--{key} does not apply to this form of {name}: leave it out")
        if key in ("length", "classes", "items") and not (isinstance(value, int) and 1 <= value <= _MAX_SIZE):
            raise PocketError(f"--{key} is {value!r}: give a number from 1 to {_MAX_SIZE}")
    return kind(**options)


def task_run(problem: Task, given: dict[str, Any]) -> RunConfig:
    defaults: dict[str, Any] = {"mixer": "dplr", "warmup": 0.02} | problem.defaults
    if given.get("optimizer") == "adamw":
        defaults |= {"learning_rate": 0.003, "clip": 1.0}
    if not has_budget(given):
        defaults["time"] = DEFAULT_SECONDS
    if given.get("steps") or given.get("tokens"):
        defaults.pop("max_epochs", None)
    pattern = ModelConfig.parse({"mixer": given.get("mixer", defaults["mixer"])}).mixer
    run = build_run(over_defaults(defaults | {"layers": max(defaults["layers"], len(pattern))}, given))
    model = ModelConfig.parse(run.model.model_dump() | problem.model | {"context": problem.length})
    return RunConfig(model=model, training=run.training)
