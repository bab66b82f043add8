"""The settings that a sweep may change, and Optuna's proposals for them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage

from ..errors import PocketError
from .importance import importance
from .record import Record
from .study import spelled

_RANDOM_TRIALS, _FEWEST_TO_EXPLAIN = 8, 10
_RANGE_KEYS = {"low", "high", "log", "step", "relative"}
Space = dict[str, Any]  # for each setting, a list of values or a range


def default_space(start: Record) -> Space:
    """Around the resolved start. Only what the budget charges for may grow, or bigger would always win."""
    space: Space = {
        "optimizer": ["muon", "adamw"],
        "learning_rate": {"low": 0.25, "high": 4.0, "log": True, "relative": True},
        "weight_decay": {"low": 0.25, "high": 4.0, "log": True, "relative": True},
        "dropout": {"low": 0.0, "high": 0.15, "step": 0.05},
        "token_dropout": {"low": 0.0, "high": 0.15, "step": 0.05},
        "cooldown": {"low": 0.4, "high": 1.0, "step": 0.1},
    }
    if start["schedule"] != "windows":
        del space["token_dropout"]
    if not start["steps"]:
        space["batch_size"] = {
            "low": -(-start["batch_size"] // 2),
            "high": 2 * start["batch_size"],
            "log": True,
        }
    if start["time"]:
        step = start["width"] // (4 if start["width"] % 64 == 0 else 3 if start["width"] % 48 == 0 else 1)
        space["width"] = {
            "low": max(step, start["width"] - step),
            "high": start["width"] + 2 * step,
            "step": step,
        }
        space["layers"] = {"low": max(len(start["mixer"]), start["layers"] - 1), "high": start["layers"] + 2}
    return space


def flat_space(space: Mapping[str, Any]) -> Space:
    """With a mixer's table spelled out as dotted keys."""
    flat: Space = {}
    for key, entry in space.items():
        nested = isinstance(entry, dict) and entry and not _RANGE_KEYS.intersection(entry)
        flat |= {f"{key}.{inner}": item for inner, item in entry.items()} if nested else {key: entry}
    return flat


def distribution(key: str, entry: Any) -> BaseDistribution:
    try:
        if isinstance(entry, list | tuple):
            return CategoricalDistribution([spelled(value) for value in entry])
        bounds = {name: value for name, value in entry.items() if name != "relative"}
        whole = isinstance(bounds["low"] + bounds["high"] + bounds.get("step", 0), int) and not entry.get(
            "relative"
        )
        return (IntDistribution if whole else FloatDistribution)(**bounds)
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        reason = f" ({error})" if isinstance(error, ValueError) else ""
        raise PocketError(
            f"the space's {key} is {entry!r}{reason}: "
            f"give a list, or a range such as {{low = 0.001, high = 0.1, log = true}}"
        ) from None


def _scale(key: str, entry: Record, automatic: Record) -> float:
    if entry.get("relative") and not isinstance(automatic.get(key), float):
        raise PocketError(f"the space's {key} is relative, but it has no automatic value: give a plain range")
    return automatic[key] if entry.get("relative") else 1


def corners(space: Space, automatic: Record) -> Iterator[Record]:
    """Each listed value and each end of a range, to be checked before any run."""
    for key, entry in space.items():
        distribution(key, entry)
        ends = (entry[end] * _scale(key, entry, automatic) for end in ("low", "high"))
        yield from ({key: value} for value in (ends if isinstance(entry, dict) else entry))


class Proposer:
    """All workers share Optuna's journal file. The trials' own files are the record; this follows them."""

    def __init__(self, journal: Path, space: Space, automatic: Record, seed: int) -> None:
        self._journal, self._space, self._automatic, self._seed = journal, space, automatic, seed
        self._distributions = {key: distribution(key, entry) for key, entry in space.items()}

    def _opened(self, number: int) -> optuna.Study:
        # Optuna's own lock would outlive a killed worker by half a minute.
        lock: Any = filelock.FileLock(self._journal.with_name(".journal.lock"))
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, multivariate=True, seed=(self._seed * 100_003 + number) % 2**32
        )
        storage = JournalStorage(JournalFileBackend(str(self._journal), lock))
        return optuna.create_study(storage=storage, sampler=sampler, study_name="sweep", load_if_exists=True)

    def _in_step(self, study: optuna.Study, trials: Sequence[Record]) -> optuna.Study:
        known = {trial.user_attrs.get("number"): trial for trial in study.get_trials(False)}
        for trial in (trial for trial in trials if trial.get("params")):
            # A failure counts as the worst, so that the search keeps away from it.
            value, number = math.inf if trial["value"] is None else trial["value"], trial["number"]
            if number not in known:
                drawn = {"params": trial["params"], "distributions": self._distributions}
                study.add_trial(
                    optuna.trial.create_trial(**drawn, value=value, user_attrs={"number": number})
                )
            elif not known[number].state.is_finished():
                study.tell(known[number].number, value)
        return study

    @contextmanager
    def _study(self, trials: Sequence[Record], number: int) -> Iterator[optuna.Study]:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            try:
                study = self._in_step(self._opened(number), trials)
            except Exception:  # damage can raise anything in Optuna, and the record has all that it held
                self._journal.unlink()
                study = self._in_step(self._opened(number), trials)
            yield study
        finally:
            optuna.logging.set_verbosity(verbosity)

    def propose(self, trials: Sequence[Record], number: int, incumbent: Record) -> tuple[Record, Record]:
        """What Optuna drew for the trial, and the changes that follow from it."""
        with self._study(trials, number) as study:
            asked = study.ask(self._distributions)
            asked.set_user_attr("number", number)
        changes = {
            key: next(value for value in entry if spelled(value) == asked.params[key])
            for key, entry in self._space.items()
            if not isinstance(entry, dict)
        }
        automatic = self._automatic[(incumbent | changes).get("optimizer", "muon")]
        for key, entry in self._space.items():
            if isinstance(entry, dict):
                value = asked.params[key] * _scale(key, entry, automatic)
                changes[key] = float(f"{value:.3g}") if isinstance(value, float) else value
        return {"optuna_number": asked.number, "params": asked.params}, changes

    def importance(self, trials: Sequence[Record]) -> dict[str, float]:
        with self._study(trials, 0) as study:
            scored = [
                (trial.params, trial.value) for trial in study.trials if trial.value not in (None, math.inf)
            ]
        return importance(*map(list, zip(*scored, strict=True))) if len(scored) >= _FEWEST_TO_EXPLAIN else {}
