"""What a comparison is asked to compare: a study file, and the arms that it spells out."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ..config.overrides import BUDGETS, build_run, flattened, known_keys, layered, read_settings, with_preset
from ..data.built_in import BUILT_IN
from ..errors import PocketError
from .header import Header, Texts

MAX_ARMS = 200
Grid = dict[str, Any]


class Study(Header):
    data: Texts = ()
    valid: Texts = ()
    text_field: str = "text"
    encoding: str | None = None
    task: str | None = None
    task_options: dict[str, Any] = Field(default_factory=dict)
    seeds: Annotated[int, Field(ge=1, le=1000)] = 5
    match_parameters: bool = False
    settings: dict[str, Any] = Field(default_factory=dict)
    arms: dict[str, dict[str, Any]] = Field(default_factory=dict)
    grid: Grid = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _settings_have_a_table(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        if stray := set(values).intersection(known_keys({})):
            raise ValueError(f"{min(stray)} is a setting: move it under [settings]")
        return values

    @classmethod
    def read(cls, path: Path) -> Self:
        """Its data lies relative to it."""
        study = cls.from_file(read_settings(path), path)
        beside = {
            key: tuple(name if name.startswith(BUILT_IN) else str(path.parent / name) for name in names)
            for key, names in (("data", study.data), ("valid", study.valid))
        }
        return study.model_copy(update={"title": study.title or path.stem} | beside)


def spelled(value: Any) -> str:
    """As `--set` takes it."""
    if isinstance(value, list | tuple):
        return ",".join(map(spelled, value))
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _axes(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, dict):
        raise PocketError("a grid is a table of settings: write it as grid.width = [64, 128]")
    axes = flattened(grid)
    for key, values in axes.items():
        if not isinstance(values, list | tuple) or not values:
            raise PocketError(f"the grid's {key} is {values!r}: give a list of one or more values")
    if math.prod(map(len, axes.values())) > MAX_ARMS:
        raise PocketError(f"the grid has more than {MAX_ARMS} points: vary less, or use sweep")
    return axes


def applying(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that this model has a part for."""
    known = {*known_keys(with_preset(settings)), "preset"}
    return {key: value for key, value in settings.items() if key in known}


def with_automatic(automatic: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A rate means something else to each optimiser, so each has automatic settings of its own."""
    return layered(automatic.get(str(given.get("optimizer")), automatic["muon"]), given)


def _grid_points(shared: dict[str, Any], axes: dict[str, list[Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each point's label and settings. A model that lacks a varied setting appears once."""
    seen = set()
    for indices in itertools.product(*(range(len(values)) for values in axes.values())):
        chosen = dict(zip(axes, indices, strict=True))
        given = applying(layered(shared, {key: axes[key][index] for key, index in chosen.items()}))
        varied = tuple((key, index) for key, index in chosen.items() if key in given and len(axes[key]) > 1)
        if varied not in seen:
            seen.add(varied)
            words = (f"{key}={spelled(given[key])}".removeprefix("mixer=") for key, _ in varied)
            yield " ".join(words), given


def expand_arms(study: Study) -> dict[str, dict[str, Any]]:
    """Each arm's given settings, by name. A shared or varied setting goes to the arms that have it."""
    arms: dict[str, dict[str, Any]] = {}
    unused = flattened(study.settings)
    for name, table in (study.arms or {"": {}}).items():
        own = flattened({key: value for key, value in table.items() if key != "grid"})
        axes = _axes(study.grid) | _axes(table.get("grid", {}))
        if fixed := set(BUDGETS).intersection([*own, *axes]):
            raise PocketError(f"all arms share {min(fixed)}: move it to the shared settings")
        if both := set(own).intersection(axes):
            raise PocketError(f"arm {name!r} sets {min(both)}, and a grid varies it: keep one of the two")
        unused |= {key: values[0] for key, values in axes.items()}
        for words, given in _grid_points(layered(study.settings, own), axes):
            if set(own) - set(given):
                build_run(with_preset(own | given))  # raises, naming the setting
            label = f"{name} {words}".strip() or "default"
            labels = (f"{label} ({copy})" if copy > 1 else label for copy in itertools.count(1))
            arms[next(label for label in labels if label not in arms)] = with_preset(given)
    known = {"preset", *(key for given in arms.values() for key in known_keys(given))}
    if unused := {key: value for key, value in unused.items() if key not in known}:
        build_run(next(iter(arms.values())) | unused)
    if not 2 <= len(arms) <= MAX_ARMS:
        raise PocketError(
            f"a comparison needs 2 to {MAX_ARMS} arms, not {len(arms)}: "
            "repeat --mixer or --arm, use --vary, or give a study file"
        )
    return arms
