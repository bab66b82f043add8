"""`bench`: rates, memory and exactness over a grid of mixers, sizes and settings."""

import itertools
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.mixers import mixer_names
from ..config.overrides import MODEL_KEYS, build_run, known_keys, with_preset
from ..config.training import RunConfig, TrainingConfig
from ..errors import PocketError
from ..formats.files import write_atomically
from ..formats.tables import csv_bytes
from ..lab.timing import Case, rate
from ..nn.devices import choose_device
from ..progress import progress_bar
from ..training.machine import Machine, check_memory, training_environment

MEASURES = ("forward", "forward_backward", "step")
_MAX_CASES = 500


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int | float) else list(values)


def _check_that_it_matters(key: str, whole_model: bool) -> None:
    if key in MODEL_KEYS and key not in ("width", "context", "ternary", "bias") and not whole_model:
        raise PocketError(
            f"setting {key} does not affect a mixer alone: add --preset to measure a whole model"
        )
    if key in TrainingConfig.model_fields and key not in ("batch_size", "precision", "kernels", "seed"):
        raise PocketError(f"setting {key} does not affect what bench measures: leave it out")


def _grid(
    mixers: list[str], axes: dict[str, list[Any]], fixed: dict[str, Any], whole_model: bool
) -> list[tuple[dict[str, Any], RunConfig]]:
    """A setting applies to the mixers that have it, and the others are measured once without it."""
    keys = {mixer: known_keys({"mixer": mixer}) for mixer in mixers}
    for key in {*axes, *fixed} - {"preset"}:
        if not any(key in known for known in keys.values()):
            build_run({"mixer": mixers[0], key: None})  # raises, naming it
        _check_that_it_matters(key, whole_model)
    cases = []
    for mixer in mixers:
        own = {key: values for key, values in axes.items() if key in keys[mixer]}
        shared = {key: value for key, value in fixed.items() if key in (*keys[mixer], "preset")}
        for values in itertools.islice(itertools.product(*own.values()), _MAX_CASES + 1):
            varied = {"mixer": mixer} | dict(zip(own, values, strict=True))
            depth = {} if whole_model else {"layers": 1, "width": 256}
            cases.append((varied, build_run(with_preset(depth | shared | varied))))
    if not 0 < len(cases) <= _MAX_CASES:
        raise PocketError(f"the grid must have from 1 to {_MAX_CASES} cases: change what it varies")
    return cases


def bench(
    mixer: str | Sequence[str] | None = None,
    *,
    batch_size: int | Sequence[int] = 8,
    length: int | Sequence[int] = 512,
    vary: Mapping[str, Sequence[Any]] | None = None,
    set: Mapping[str, Any] | None = None,
    preset: str | None = None,
    repeats: int = 5,
    profile: bool = False,
    csv: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    device: str = "auto",
    progress: bool = False,
) -> dict[str, Any]:
    """Measure each mixer alone or, with a preset, inside that whole model. Rates are tokens a second."""
    if repeats < 1:
        raise PocketError(f"repeats is {repeats}: give at least 1")
    if csv and Path(csv).exists():
        raise PocketError(f"{csv} exists: give a new name for --csv")
    fixed, mixers = dict(set or {}) | ({"preset": preset} if preset else {}), _listed(mixer or mixer_names())
    if "preset" not in fixed:
        mixers = [name for pattern in mixers for name in pattern.split(",")]  # alone, a mixer has no pattern
    axes = {
        "batch_size": _listed(fixed.pop("batch_size", batch_size)),
        "context": _listed(fixed.pop("context", length)),
    }
    grid = _grid(
        mixers,
        axes | {key: _listed(values) for key, values in (vary or {}).items()},
        fixed,
        "preset" in fixed,
    )
    with training_environment(threads), progress_bar("Measuring", progress) as update:
        cases: list[Case] = []
        rows = []
        for varied, run in grid:
            update(len(cases) / len(grid) / (repeats + 1), "")
            machine = Machine.for_run(run.training, choose_device(device), threads)
            check_memory(run, machine)
            cases.append(Case(run, machine, "preset" in fixed))
            for measure in MEASURES:
                getattr(cases[-1], measure)()  # compiles
            rows.append({"length" if key == "context" else key: value for key, value in varied.items()})
        rates: list[dict[str, list[float]]] = [{measure: [] for measure in MEASURES} for _ in cases]
        # The cases take turns, so that drift in the machine falls on all alike.
        for turn, (_, index) in enumerate(itertools.product(range(repeats), range(len(cases))), len(cases)):
            update(turn / len(cases) / (repeats + 1), rows[index]["mixer"])
            for measure in MEASURES:
                rates[index][measure].append(rate(getattr(cases[index], measure)))
        for row, case, measured in zip(rows, cases, rates, strict=True):
            for measure, values in measured.items():
                median = row[f"{measure}_tokens_per_second"] = statistics.median(values)
                row[f"{measure}_spread"] = (max(values) - min(values)) / median
            row |= case.facts() | ({"profile": case.profile()} if profile else {})
    if csv:
        write_atomically(
            Path(csv), csv_bytes([{k: v for k, v in row.items() if k != "profile"} for row in rows])
        )
    return {"scope": "model" if "preset" in fixed else "mixer", "repeats": repeats, "cases": rows}
