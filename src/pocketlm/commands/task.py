"""`task`: train on a small problem, and score fresh examples."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config.overrides import given_settings, run_settings
from ..errors import PocketError
from ..formats.files import unused_path, write_atomically
from ..formats.tables import csv_bytes
from ..nn import Backbone
from ..nn.devices import choose_device
from ..progress import progress_bar
from ..tasks import synthetic
from ..tasks.base import Task, TaskObjective, predict
from ..tasks.catalogue import make_task, refuse_text_settings, task_run
from ..tasks.forecast import Series
from ..training.loop import Trainer
from ..training.machine import Machine, check_memory, training_environment

_LONGER = 4
_FARTHEST = 1000  # rows ahead


def _new_file(path: Path | None, suffix: str, verb: str) -> Path | None:
    if path and (path.exists() or path.suffix.lower() != suffix):
        exists = ", which exists" * path.exists()
        raise PocketError(f"cannot {verb} to {path}{exists}: give a new file name that ends in {suffix}")
    return path


def _check_ahead(problem: Task, ahead: int | None, table: Path | None) -> None:
    if not isinstance(problem, Series):
        if ahead is not None or table:
            raise PocketError("--ahead and --out are for forecast --data FILE: leave them out")
    elif ahead is not None and not 1 <= ahead <= (most := min(_FARTHEST, problem.test_rows)):
        raise PocketError(f"--ahead is {ahead}: give from 1 to {most}, so that its error can be measured")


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
    column: str | Sequence[str] | None = None,
    ahead: int | None = None,
    out: str | os.PathLike[str] | None = None,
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
    """`plot` is where to write a PNG of predictions and errors; True picks a new name.

    A CSV also gets a `forecast` of the next rows, so many `ahead`; `out` is a CSV to write them to.
    """
    given = given_settings(
        config, set, time=time, steps=steps, mixer=mixer, preset=preset, ternary=ternary, seed=seed
    )
    refuse_text_settings(set or {})
    picture = unused_path(f"task-{name}", ".png") if plot is True else Path(plot) if plot else None
    picture, table = (
        _new_file(picture, ".png", "plot"),
        _new_file(Path(out) if out else None, ".csv", "write"),
    )
    options = {"length": length, "classes": classes, "items": items, "size": size, "encoding": encoding}
    options |= {"curriculum": curriculum or None, "data": Path(data) if data else None}  # type: ignore[dict-item]
    options["column"] = [column] if isinstance(column, str) else column  # type: ignore[assignment]
    problem = make_task(name, {key: value for key, value in options.items() if value is not None})
    run, beyond = task_run(problem, given), {}
    _check_ahead(problem, ahead, table)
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
        if isinstance(problem, Series):
            beyond = problem.forecast(partial(predict, trainer.model, machine=machine), ahead or 1)
    if table:
        rows = ({"steps ahead": step} | row for step, row in enumerate(beyond["forecast"], 1))
        write_atomically(table, csv_bytes(list(rows)))
    if picture:
        from ..tasks.plot import plot as draw

        measure = next(iter(scores))
        title = f"{name} with {', '.join(run.model.mixer)}: {measure} {scores[measure]:.4g}"
        write_atomically(
            picture,
            draw(title, problem, test, predictions, baselines, beyond.get("forecast", ()) if ahead else ()),
        )
    described = {
        "task": name,
        "length": problem.length,
        "plot": picture and str(picture),
        "settings": run_settings(run),
    }
    return scores | trainer.summary() | described | beyond
