"""A sweep's part of the record: what was proposed, and what became of it."""

from pathlib import Path

from .record import Experiment, Record, read_sealed

BEST, CONCLUSION = "best.toml", "conclusion.json"
FRESH_SEEDS = 3


def trial_file(experiment: Experiment, number: int, stage: str) -> Path:
    return experiment.path / "trials" / f"{number:04d}.{stage}.json"


def read_trials(experiment: Experiment, stage: str = "decided") -> list[Record]:
    """The `proposed` or the `decided` ones, in the order of that event."""
    paths = (experiment.path / "trials").glob(f"[0-9]*.{stage}.json")
    return sorted(
        (read_sealed(path, "trial") for path in paths), key=lambda trial: (trial[stage], trial["number"])
    )


def incumbent(decided: list[Record]) -> Record:
    """The latest change that was kept. Workers' clocks may differ, so they are counted."""
    return max((trial for trial in decided if trial["generation"] is not None), key=lambda t: t["generation"])


def arm_of(trial: Record, split: str = "valid") -> Record:
    name = f"trial-{trial['number']}" + ("-test" if split == "test" else "")
    return {"name": name, "settings": trial["settings"]}


def read_conclusion(experiment: Experiment) -> Record | None:
    path = experiment.path / CONCLUSION
    return read_sealed(path, "conclusion") if path.exists() else None
