"""`task`: train on a small problem, and score fresh examples."""

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config.base import suggestion
from ..config.model import ModelConfig
from ..config.overrides import build_run, given_settings, has_budget, over_defaults, run_settings
from ..config.training import RunConfig
from ..errors import PocketError
from ..formats.files import unused_path, write_atomically
from ..nn import Backbone
from ..nn.devices import choose_device
from ..progress import progress_bar
from ..tasks import forecast, mnist, synthetic
from ..tasks.base import Task, TaskObjective, predict
from ..training.loop import Trainer
from ..training.machine import Machine, check_memory, training_environment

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
    }
)
_LONGER = 4
_MAX_SIZE = 2**16


def _made(name: str, options: dict[str, Any]) -> Task:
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


def _run_of(problem: Task, given: dict[str, Any]) -> RunConfig:
    defaults: dict[str, Any] = {"mixer": "dplr", "warmup": 0.02} | problem.defaults
    if given.get("optimizer") == "adamw":
        defaults |= {"learning_rate": 0.003, "clip": 1.0}
    if not has_budget(given):
        defaults["time"] = DEFAULT_SECONDS
    if given.get("steps"):
        defaults.pop("max_epochs", None)
    pattern = ModelConfig.parse({"mixer": given.get("mixer", defaults["mixer"])}).mixer
    run = build_run(over_defaults(defaults | {"layers": max(defaults["layers"], len(pattern))}, given))
    model = ModelConfig.parse(run.model.model_dump() | problem.model | {"context": problem.length})
    return RunConfig(model=model, training=run.training)


def task(
    name: str,
    *,
    mixer: str | Sequence[str] | None = None,
    time: float | None = None,
    steps: int | None = None,
    data: str | os.PathLike[str] | None = None,
    length: int | None = None,
    classes: int | None = None,
    items: int | None = None,
    curriculum: bool = False,
    size: str | None = None,
    encoding: str | None = None,
    preset: str | None = None,
    ternary: bool | None = None,
    config: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    seed: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    plot: str | os.PathLike[str] | bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """`plot` is where to write a PNG of predictions and errors; True picks a new name."""
    given = given_settings(
        config, set, time=time, steps=steps, mixer=mixer, preset=preset, ternary=ternary, seed=seed
    )
    if fixed := _SET_BY_THE_TASK.intersection(set or ()):
        raise PocketError(
            f"setting {min(fixed)} does not apply to a task: leave it out, or use --length or --classes"
        )
    picture = unused_path(f"task-{name}", ".png") if plot is True else Path(plot) if plot else None
    if picture and (picture.exists() or picture.suffix.lower() != ".png"):
        raise PocketError(f"cannot plot to {picture}: give a new file name that ends in .png")
    options = {"length": length, "classes": classes, "items": items, "size": size, "encoding": encoding}
    options |= {"curriculum": curriculum or None, "data": Path(data) if data else None}  # type: ignore[dict-item]
    problem = _made(name, {key: value for key, value in options.items() if value is not None})
    run = _run_of(problem, given)
    with training_environment(threads):
        machine = Machine.for_run(run.training, choose_device(device), threads)
        check_memory(run, machine)
        torch.manual_seed(run.training.seed)
        trainer = Trainer(
            Backbone(run.model), TaskObjective(problem, run, machine.device), run.training, machine
        )
        trainer.rehearse()
        with progress_bar("Training", progress) as update:
            for position in trainer.steps():
                update(trainer.progress(), position.note)
        fresh = np.random.default_rng([run.training.seed, 1])
        test = problem.test_examples(fresh)
        predictions = predict(trainer.model, test, machine)
        baselines = problem.baselines(test)
        scores = problem.scores(test, predictions, baselines)
        if (
            isinstance(problem, synthetic.SelectiveCopying | synthetic.Induction)
            and run.model.added_positions == "none"
        ):
            longer = problem.test_examples(fresh, _LONGER * problem.length)
            stretched = problem.scores(longer, predict(trainer.model, longer, machine), {})
            scores["accuracy_at_4x_length"] = stretched["accuracy"]
    if picture:
        from ..tasks.plot import plot as draw

        measure = next(iter(scores))
        title = f"{name} with {', '.join(run.model.mixer)}: {measure} {scores[measure]:.4g}"
        write_atomically(picture, draw(title, problem, test, predictions, baselines))
    described = {
        "task": name,
        "length": problem.length,
        "plot": picture and str(picture),
        "settings": run_settings(run),
    }
    return scores | trainer.summary() | described
