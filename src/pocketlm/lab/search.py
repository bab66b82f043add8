"""The rules of a sweep: propose, train, confirm on fresh seeds, and keep or discard."""

import logging
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress

import tomli_w

from ..config.overrides import BUDGETS, flattened, layered, with_preset
from ..errors import PocketError
from ..formats.files import write_atomically
from ..formats.locks import BusyError, held
from ..progress import Update
from .comparison import run_arm, run_arms
from .record import Experiment, Record, now, value_of, write_sealed
from .space import Proposer
from .study import applying, with_automatic
from .trials import BEST, CONCLUSION, FRESH_SEEDS, arm_of, incumbent, read_trials, trial_file
from .verdicts import gain_holds
from .wording import assignments, figure
from .worker import Worker

SHARED_BY_TRIALS = {*BUDGETS, "seed", "valid_fraction", "split", "keep_best"}
Advance = Callable[[float], None]

log = logging.getLogger(__name__)


def changed(given: Record, changes: Record) -> Record:
    """A new mixer sheds the settings of the old one."""
    if fixed := SHARED_BY_TRIALS.intersection(changes):
        raise PocketError(f"all trials share {min(fixed)}: leave it out of the changes")
    return applying(layered(given, with_preset(changes)))


class Search:
    """Several processes may work on one. Each locks its trial, so a free lock means a dead worker."""

    def __init__(self, experiment: Experiment, plan: Record, worker: Worker) -> None:
        self._experiment, self._plan, self._worker = experiment, plan, worker
        self._start = plan["asked"]["start"]
        journal = experiment.path / "optuna.journal"
        self._proposer = Proposer(journal, plan["space"], plan["automatic"], self._start.get("seed", 0))

    def _lock(self, name: object, wait: bool = True) -> AbstractContextManager[None]:
        return held(self._experiment.path / ".locks" / str(name), wait)

    def _decided(self) -> list[Record]:
        return read_trials(self._experiment)

    def _propose(self, locks: ExitStack, given: Record, **described: object) -> Record:
        number = len(read_trials(self._experiment, "proposed"))
        locks.enter_context(self._lock(number))
        trial = {"number": number, "proposed": now(), "optuna_number": None} | described
        trial |= {"given": given, "settings": with_automatic(self._plan["automatic"], given)}
        return write_sealed(trial_file(self._experiment, number, "proposed"), "trial", trial)

    def _is_decided(self, trial: Record) -> bool:
        return trial_file(self._experiment, trial["number"], "decided").exists()

    def _claim(self, locks: ExitStack, wanted: int) -> Record | None:
        """An abandoned trial, or else a new one while there are fewer than `wanted`."""
        with self._lock("proposing"):
            proposed = read_trials(self._experiment, "proposed")
            for trial in proposed:
                with suppress(BusyError):
                    if not self._is_decided(trial):
                        locks.enter_context(self._lock(trial["number"], wait=False))
                        return trial
            if sum(trial["optuna_number"] is not None for trial in proposed) >= wanted:
                return None
            decided = self._decided()
            given = incumbent(decided)["given"]
            drawn, changes = self._proposer.propose(decided, len(proposed), given)
            return self._propose(locks, changed(given, changes), **drawn, changes=changes, description="")

    def _value(self, trial: Record, replicate: int, advance: Advance) -> float | None:
        return value_of(run_arm(self._experiment, self._worker, arm_of(trial), replicate, advance))

    def _confirm(
        self, trial: Record, best: Record, advance: Advance
    ) -> tuple[bool, list[list[float | None]]]:
        """Both run on seeds that nothing has used, until the change loses on one."""
        pairs: list[list[float | None]] = []
        first = 1 + FRESH_SEEDS * (1 + trial["number"])
        for replicate in range(first, first + FRESH_SEEDS):
            ours, theirs = (self._value(side, replicate, advance) for side in (trial, best))
            pairs.append([ours, theirs])
            if ours is None or (theirs is not None and ours >= theirs):
                return False, pairs
        gains = [theirs - ours for ours, theirs in pairs if ours is not None and theirs is not None]
        return len(gains) < FRESH_SEEDS or gain_holds(gains), pairs

    def _decide(self, trial: Record, advance: Advance) -> Record:
        run = run_arm(self._experiment, self._worker, arm_of(trial), 0, advance)
        value, decision = value_of(run), "discard" if run["status"] == "finished" else run["status"]
        outcome: Record = {
            "value": value,
            "error": run.get("error"),
            "decision": decision,
            "generation": None,
            "pairs": [],
        }

        def promising(best: Record) -> bool:
            return value is not None and (best["held"] is None or value < best["held"])

        with ExitStack() as locks:
            if not trial["number"]:
                outcome |= {"decision": "start", "generation": 0, "held": value}
            elif promising(incumbent(self._decided())):
                locks.enter_context(self._lock("confirming"))  # so that the best cannot change meanwhile
                if promising(best := incumbent(self._decided())):
                    holds, pairs = self._confirm(trial, best, advance)
                    outcome |= {"decision": "did not hold", "against": best["number"], "pairs": pairs}
                    if holds:
                        mean = statistics.fmean(ours for ours, _ in pairs if ours is not None)
                        outcome |= {"decision": "keep", "generation": best["generation"] + 1, "held": mean}
            path = trial_file(self._experiment, trial["number"], "decided")
            trial = write_sealed(path, "trial", trial | outcome | {"decided": now()})
            if trial["generation"] is not None:
                self._write_best(trial)
        words = trial["description"] or assignments(trial["changes"])
        log.info("Trial %d: %s, %s. %s", trial["number"], figure(value), trial["decision"], words)
        return trial

    def _write_best(self, trial: Record) -> None:
        settings = {
            key: value for key, value in trial["settings"].items() if value is not None and key != "seed"
        }
        write_atomically(self._experiment.path / BEST, tomli_w.dumps(settings).encode())

    def begin(self, advance: Advance) -> None:
        """Run the start, which every worker needs before it can judge a change."""
        with self._lock("proposing"), ExitStack() as locks:
            if not self._decided():
                begun = read_trials(self._experiment, "proposed")
                self._decide(
                    begun[0] if begun else self._propose(locks, self._start, changes={}, description=""),
                    advance,
                )

    def try_change(self, changes: Record, description: str, advance: Advance) -> Record:
        with ExitStack() as locks:
            with self._lock("proposing"):
                given = incumbent(self._decided())["given"]
                if changes.get("optimizer", before := given.get("optimizer", "muon")) != before:
                    # They were tuned for the other optimiser.
                    given = {key: given[key] for key in given if key not in ("learning_rate", "weight_decay")}
                given = changed(given, changes)
                stray = {
                    key: value for key, value in flattened(changes).items() if key not in {*given, "preset"}
                }
                self._worker.call("resolved", with_automatic(self._plan["automatic"], given | stray))
                trial = self._propose(locks, given, changes=changes, description=description)
            return self._decide(trial, advance)

    def search(self, wanted: int, update: Update) -> None:
        """Returns once every trial is decided, by this worker or another."""
        before = len(self._decided())
        while True:
            with ExitStack() as locks:
                trial = self._claim(locks, wanted)
                if trial and not self._is_decided(trial):
                    share = (len(self._decided()) - before) / max(1, wanted + 1 - before)
                    self._decide(trial, lambda _, share=share, n=trial["number"]: update(share, f"trial {n}"))  # type: ignore[misc]
            if not trial:
                running = [t for t in read_trials(self._experiment, "proposed") if not self._is_decided(t)]
                if not running:
                    return
                with self._lock(running[0]["number"]):
                    pass

    def conclude(self, update: Update) -> None:
        """Score the start and the winner on the text that no decision has seen."""
        with self._lock("confirming"):
            decided = self._decided()
            winner = incumbent(decided)
            self._write_best(winner)
            if len(decided) > 1:
                arms = [arm_of(trial, "test") for trial in (decided[0], winner)[: 1 + bool(winner["number"])]]
                run_arms(self._experiment, self._worker, arms, range(1, 1 + FRESH_SEEDS), update, "test")
                with self._lock("proposing"):
                    conclusion = {
                        "winner": winner["number"],
                        "importance": self._proposer.importance(decided),
                    }
                write_sealed(self._experiment.path / CONCLUSION, "conclusion", conclusion)
