"""`compare`: arms under one budget, paired by seed, with a verdict for each."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.overrides import has_budget, layered, read_settings
from ..data.documents import Paths, as_paths
from ..errors import PocketError
from ..formats.locks import held
from ..lab.comparison import (
    DEFAULT_SECONDS,
    check_plugins,
    forget_mended_crashes,
    held_out_by,
    located,
    open_plan,
    run_arms,
    settle_arms,
)
from ..lab.record import Experiment
from ..lab.study import Study, expand_arms
from ..lab.worker import Worker
from ..progress import progress_bar

log = logging.getLogger(__name__)


def _named(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _check_source(study: Study, keep_models: bool) -> None:
    if not study.task and not study.data:
        raise PocketError("no data: name a text, a study file that names one, or a --task")
    if study.task and (study.valid or len(study.data) > 1 or keep_models):
        raise PocketError("a task takes at most one data path, and neither --valid nor --keep-models")
    if study.task_options and not study.task:
        raise PocketError("task options need a task: add --task, or leave them out")


def compare(
    data: Paths | None = None,
    out: str | os.PathLike[str] = "comparison",
    *,
    mixer: str | Sequence[str] | None = None,
    arms: Mapping[str, Mapping[str, Any]] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    task: str | None = None,
    task_options: Mapping[str, Any] | None = None,
    valid: Paths | None = None,
    seeds: int | None = None,
    time: float | None = None,
    steps: int | None = None,
    tokens: int | None = None,
    match_parameters: bool | None = None,
    preset: str | None = None,
    ternary: bool | None = None,
    tokenizer: str | None = None,
    context: int | None = None,
    config: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    title: str | None = None,
    question: str | None = None,
    keep_models: bool = False,
    threads: int | None = None,
    device: str = "auto",
    text_field: str | None = None,
    encoding: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """`data` is text, or a study file and any text to replace its own. Arguments override the study."""
    paths = as_paths(data or ())
    study = Study.read(paths.pop(0)) if paths and paths[0].suffix.lower() == ".toml" else Study()
    flags = _named(time=time, steps=steps, tokens=tokens, preset=preset, ternary=ternary, context=context)
    settings = layered(
        study.settings,
        read_settings(config) if config else {},
        set or {},
        flags | _named(tokenizer=tokenizer),
    )
    if mixer and "mixer" in (vary or {}):
        raise PocketError("--mixer and --vary mixer both list mixers: keep one of the two")
    if not all(isinstance(table, Mapping | None) for table in (arms, vary)):
        raise PocketError("arms and vary are dictionaries: give arms={'name': {...}} or vary={'key': [...]}")
    mixers = {"mixer": [mixer] if isinstance(mixer, str) else list(mixer)} if mixer else {}
    study = Study.parse(
        study.model_dump()
        | _named(task=task, seeds=seeds, match_parameters=match_parameters, title=title, question=question)
        | _named(
            data=located(paths) or None,
            valid=located(valid) or None,
            text_field=text_field,
            encoding=encoding,
        )
        | {
            "settings": settings if has_budget(settings) else settings | {"time": DEFAULT_SECONDS},
            "task_options": study.task_options | dict(task_options or {}),
            "arms": study.arms | dict(arms or {}),
            "grid": layered(study.grid, mixers, vary or {}),
        }
    )
    _check_source(study, keep_models)
    given = expand_arms(study)
    if unknown := [name for name in study.headline if name not in given]:
        raise PocketError(f"the headline names {unknown[0]!r}; choose from the arms {', '.join(given)}")
    source = study.model_dump(include={"task", "task_options", "text_field", "encoding"})
    source |= {"data": located(study.data), "valid": located(study.valid), "test": False}
    source |= held_out_by(list(given.values()))
    asked = {
        "task": study.task,
        "arms": list(given),
        "arm": given,
        "match_parameters": study.match_parameters,
    }

    experiment = Experiment(Path(out))
    check_plugins(experiment)
    with Worker(source, threads, device) as worker:
        from ..lab.summary import summarise  # SciPy loads while the worker starts

        plan = experiment.plan_for("comparison", asked)
        if plan is None:
            plan = open_plan(worker, source, list(given.values()), next(iter(given.values())))
            settled = settle_arms(worker, plan["automatic"], given, study.match_parameters)
            plan |= {"kind": "comparison", "asked": asked, "arms": settled}
        fingerprint = worker.call("fingerprint")
        with held(experiment.path / ".lock"), progress_bar("Comparing", progress) as update:
            plan = experiment.plan_for("comparison", asked) or plan  # another process may have come first
            experiment.check_data(plan, fingerprint)
            if "seeds" in plan:
                log.info("Resuming: finished runs and experiment.toml stay as they are.")
                forget_mended_crashes(experiment)
            plan = experiment.write_plan(plan | {"seeds": max(study.seeds, plan.get("seeds", 0))}, study)
            run_arms(experiment, worker, plan["arms"], range(plan["seeds"]), update, keep_models=keep_models)
    return summarise(experiment, plan, experiment.runs())
