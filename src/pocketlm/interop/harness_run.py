"""Run the harness's tasks, and put chance beside each score."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from ..config.base import suggestion
from ..errors import PocketError
from ..extras import required
from ..model import Model


def _chance(samples: list[dict[str, Any]]) -> float:
    return float(np.mean([1 / len(sample["arguments"]) for sample in samples]))


def run_tasks(
    model: Model,
    tasks: list[str],
    include_path: Path | None,
    limit: int | None,
    shots: int | None,
    progress: bool,
) -> dict[str, Any]:
    harness = required("lm_eval", "lm-eval")
    from .harness import PocketLM

    if include_path and not include_path.is_dir():
        raise PocketError(f"{include_path} is not a folder: give one that holds tasks as YAML files")
    if (limit is not None and limit < 1) or (shots or 0) < 0:
        raise PocketError("give a limit of 1 or more, and 0 shots or more")
    # Indexing the built-in tasks takes seconds, so it waits until one is needed.
    for built_in in (False, True):
        manager = required("lm_eval.tasks").TaskManager(include_path=include_path, include_defaults=built_in)
        if not (unknown := [name for name in tasks if name not in manager.all_tasks]):
            break
    else:
        hint = suggestion(unknown[0], list(manager.all_tasks))
        raise PocketError(
            f"unknown task {unknown[0]!r}{hint}: give the `task` of a YAML file in --include-path"
        )
    options = {"task_manager": manager, "limit": limit, "num_fewshot": shots, "bootstrap_iters": 1000}
    try:
        with redirect_stdout(sys.stderr):
            found = harness.simple_evaluate(PocketLM(model, progress=progress), tasks=tasks, **options)
    except PocketError:
        raise
    except Exception as error:  # a task is someone else's code and data
        reason = str(error).strip().partition("\n")[0]
        raise PocketError(
            f"the harness failed ({type(error).__name__}: {reason}): check the task and its data"
        ) from error

    def chosen_among(name: str) -> list[dict[str, Any]]:
        if name in found["samples"]:
            return found["samples"][name] * (found["configs"][name]["output_type"] == "multiple_choice")
        return [sample for part in found["group_subtasks"].get(name, ()) for sample in chosen_among(part)]

    results = {}
    for name, row in found["results"].items():
        scores = {key.removesuffix(",none"): value for key, value in row.items() if "," in key}
        results[name] = {key: float(value) for key, value in scores.items() if not isinstance(value, str)}
        if samples := chosen_among(name):
            results[name] |= {"chance": _chance(samples), "questions": len(samples)}
    return {"tasks": results}
