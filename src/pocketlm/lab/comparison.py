"""Run arms against each other: interleaved, paired by seed, and each run once."""

import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from ..config.mixers import added_mixers
from ..config.overrides import BUDGETS
from ..data.built_in import BUILT_IN
from ..data.documents import Paths, as_paths
from ..errors import PocketError
from ..progress import Update
from .provenance import plugin_hashes
from .record import Experiment, Record
from .study import with_automatic
from .worker import Worker

DEFAULT_SECONDS = 10.0

log = logging.getLogger(__name__)


def located(paths: Paths | None) -> list[str]:
    """Whole paths, so that an experiment can go on from any folder."""
    return [
        str(path if str(path).startswith(BUILT_IN) else path.absolute()) for path in as_paths(paths or ())
    ]


def held_out_by(arms: list[Record]) -> Record:
    first, *others = (
        {"valid_fraction": arm.get("valid_fraction"), "split": arm.get("split", "spread")} for arm in arms
    )
    if any(other != first for other in others):
        raise PocketError("all arms share valid_fraction and split: give them in the shared settings")
    return first


def budget_of(settings: Record) -> Record:
    return {key: settings[key] for key in BUDGETS if settings.get(key)}


def check_plugins(experiment: Experiment) -> None:
    """One arm must not mix runs of two versions of a mixer."""
    loaded, added = plugin_hashes(), set(added_mixers())
    for run in experiment.runs() if loaded else ():
        used = added.intersection(run.get("settings", {}).get("mixer", ()))
        for name, digest in run["provenance"]["plugins"].items():
            if used and loaded.get(name, digest) != digest:
                raise PocketError(
                    f"{name} has changed since {run['arm']} ran in {experiment.path}: restore it, give the "
                    "new mixer a file and a name of its own, or choose another --out"
                )


def forget_mended_crashes(experiment: Experiment) -> None:
    """A run that crashed has no result to lose, and gets another try once a plugin has changed."""
    loaded = plugin_hashes()
    for run in experiment.runs():
        if run["status"] == "crashed" and run["provenance"]["plugins"] != loaded:
            shutil.rmtree(experiment.run_folder(run["arm"], run["replicate"]))


def open_plan(worker: Worker, source: Record, arms: list[Record], first: Record) -> Record:
    """What comparisons and sweeps both settle before their first run."""
    automatic = worker.call("automatic", arms)
    settings = with_automatic(automatic, first)
    worker.call("resolved", settings)
    data = {"source": source, "fingerprint": worker.call("fingerprint"), "budget": budget_of(first)}
    return data | {"automatic": automatic} | worker.call("yardsticks", settings)


def settle_arms(worker: Worker, automatic: Record, arms: dict[str, Record], match: bool) -> list[Record]:
    settled: list[Record] = []
    sized_apart = len({str(given.get("width")) for given in arms.values()}) > 1
    for name, given in arms.items():
        settings = with_automatic(automatic, given)
        try:
            if match and settled:
                settings = worker.call(
                    "with_parameters_of", settled[0]["settings"], settings, not sized_apart
                )
            settled.append(
                {"name": name, "settings": settings, "resolved": worker.call("resolved", settings)}
            )
        except PocketError as error:
            raise PocketError(f"arm {name!r}: {error}") from None
    return settled


def run_arm(
    experiment: Experiment,
    worker: Worker,
    arm: Record,
    replicate: int,
    advance: Callable[[float], None],
    split: str = "valid",
    keep_model: bool = False,
) -> Record:
    def train(folder: Path) -> Record:
        settings = arm["settings"] | {"seed": arm["settings"].get("seed", 0) + replicate}
        run = worker.run(settings, split, folder if keep_model else None, advance)
        if run["status"] != "finished":
            where = " (its result.json has the traceback)" * bool(run.get("traceback"))
            log.warning(
                "%s %s with seed %d: %s%s", arm["name"], run["status"], run["seed"], run["error"], where
            )
        return run

    return experiment.run_once(arm["name"], replicate, train)


def run_arms(
    experiment: Experiment,
    worker: Worker,
    arms: Sequence[Record],
    replicates: range,
    update: Update,
    split: str = "valid",
    keep_models: bool = False,
) -> None:
    # Each round starts one arm later, so that no arm always follows the same one.
    turns = [(seed, arms[(seed + turn) % len(arms)]) for seed in replicates for turn in range(len(arms))]
    turns = [(seed, arm) for seed, arm in turns if not experiment.run_folder(arm["name"], seed).exists()]
    for done, (replicate, arm) in enumerate(turns):

        def advance(share: float, done: int = done, name: str = arm["name"]) -> None:
            update((done + share) / len(turns), f"run {done + 1} of {len(turns)}: {name}")

        run_arm(experiment, worker, arm, replicate, advance, split, keep_models)
