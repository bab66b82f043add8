"""`sweep` searches for better settings; `trial` tries one change of your own under the same rules."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.base import suggestion
from ..config.overrides import given_settings, has_budget, read_settings
from ..data.documents import Paths
from ..errors import PocketError
from ..formats.locks import held
from ..lab.comparison import DEFAULT_SECONDS, check_plugins, held_out_by, located, open_plan
from ..lab.header import Header
from ..lab.record import Experiment, Record
from ..lab.search import Search, changed
from ..lab.space import Space, corners, default_space, flat_space
from ..lab.study import with_automatic
from ..lab.summary import summarise
from ..lab.trials import BEST, incumbent, read_trials
from ..lab.worker import Worker
from ..progress import progress_bar


def _checked_space(worker: Worker, automatic: Record, asked: Record) -> Space:
    start = asked["start"]
    space = asked["space"] or default_space(worker.call("resolved", with_automatic(automatic, start)))
    for key in asked["fixed"]:
        if key not in space:
            raise PocketError(
                f"--fix {key}: the search changes only {', '.join(space)}{suggestion(key, list(space))}"
            )
    space = {key: entry for key, entry in space.items() if key not in asked["fixed"]}
    if not space:
        raise PocketError("nothing is left to search: fix fewer settings")
    mixers = [{"mixer": mixer} for mixer in space["mixer"]] if isinstance(space.get("mixer"), list) else [{}]
    for corner in corners(space, automatic["muon"]):
        options = (changed(start, mixer | corner) for mixer in mixers)
        given = next((option for option in options if set(corner) <= set(option)), start | corner)
        worker.call("resolved", with_automatic(automatic, given))
    return space


def sweep(
    data: Paths,
    out: str | os.PathLike[str],
    *,
    trials: int = 30,
    space: str | Path | Mapping[str, Any] | None = None,
    fix: Sequence[str] = (),
    valid: Paths | None = None,
    time: float | None = None,
    steps: int | None = None,
    tokens: int | None = None,
    preset: str | None = None,
    mixer: str | Sequence[str] | None = None,
    ternary: bool | None = None,
    tokenizer: str | None = None,
    context: int | None = None,
    config: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    seed: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    text_field: str = "text",
    encoding: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """The settings given are the start. `trials` counts Optuna's proposals over all workers and all calls."""
    if not 0 <= trials <= 9_000:
        raise PocketError(f"trials is {trials}: give a number from 0 to 9,000")
    shape = {"preset": preset, "mixer": mixer, "ternary": ternary, "tokenizer": tokenizer, "context": context}
    start = given_settings(config, set, time=time, steps=steps, tokens=tokens, seed=seed, **shape)
    start = start if has_budget(start) else start | {"time": DEFAULT_SECONDS}
    own_space = flat_space(read_settings(space) if isinstance(space, str | Path) else space or {})
    if space is not None and not own_space:
        raise PocketError("the space is empty: list settings in it, or leave it out")
    asked = {"start": start, "space": own_space, "fixed": sorted([fix] if isinstance(fix, str) else fix)}
    source: Record = {
        "data": located(data),
        "valid": located(valid),
        "text_field": text_field,
        "encoding": encoding,
    }
    source |= held_out_by([start]) | {"test": True}

    experiment = Experiment(Path(out))
    check_plugins(experiment)
    with Worker(source, threads, device) as worker:
        plan = experiment.plan_for("sweep", asked)
        if plan is None:
            # A relative range needs the automatic value, whatever the start has instead.
            open_keys = (
                "optimizer",
                "learning_rate",
                "weight_decay",
                *(k for k, e in own_space.items() if "relative" in str(e)),
            )
            plan = open_plan(worker, source, [{k: v for k, v in start.items() if k not in open_keys}], start)
            plan |= {
                "kind": "sweep",
                "asked": asked,
                "space": _checked_space(worker, plan["automatic"], asked),
            }
            with held(experiment.path / ".lock", wait=True):
                header = Header(question="Which settings do best under this budget?")
                plan = experiment.plan_for("sweep", asked) or experiment.write_plan(plan, header)
        experiment.check_data(plan, worker.call("fingerprint"))
        search = Search(experiment, plan, worker)
        with progress_bar("Running the start", progress) as update:
            search.begin(lambda share: update(share, ""))
        with progress_bar("Searching", progress) as update:
            search.search(trials, update)
        with progress_bar("Testing", progress) as update:
            search.conclude(update)
    return summarise(experiment, plan, experiment.runs())


def trial(
    folder: str | os.PathLike[str],
    description: str,
    *,
    set: Mapping[str, Any] | None = None,
    mixer: str | Sequence[str] | None = None,
    threads: int | None = None,
    device: str = "auto",
    progress: bool = False,
) -> dict[str, Any]:
    """Try a change to a sweep's best settings so far. It is kept only if it holds on fresh seeds."""
    experiment, changes = Experiment(Path(folder)), dict(set or {}) | ({"mixer": mixer} if mixer else {})
    plan = experiment.plan_for("sweep", None)
    if plan is None:
        raise PocketError(
            f"{folder} holds no sweep: start one with pocketlm sweep DATA --out {folder} --trials 0"
        )
    if not changes:
        raise PocketError("the trial changes nothing: add --set KEY=VALUE or --mixer")
    check_plugins(experiment)
    with Worker(plan["source"], threads, device) as worker, progress_bar("Training", progress) as update:
        experiment.check_data(plan, worker.call("fingerprint"))
        search = Search(experiment, plan, worker)
        search.begin(lambda share: update(share, "the start"))
        decided = search.try_change(changes, description, lambda share: update(share, ""))
    best = incumbent(read_trials(experiment))
    result = {"trial": decided["number"], "decision": decided["decision"], "bits_per_byte": decided["value"]}
    result |= {"fresh_seeds": decided["pairs"], "error": decided["error"]}
    return result | {
        "best_trial": best["number"],
        "best_bits_per_byte": best["held"],
        "config": str(experiment.path / BEST),
    }
