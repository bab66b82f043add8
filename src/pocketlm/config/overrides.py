"""Flat settings, as people give them, and their way into a typed run."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import PocketError
from ..text import read_text
from .base import suggestion
from .mixers import mixer_entry, mixer_names
from .model import ModelConfig
from .presets import PRESETS
from .training import RunConfig, TrainingConfig

BUDGETS = ("time", "steps", "tokens")
# Text fixes what goes in and comes out, and mixers' settings have keys of their own.
_NOT_SETTABLE = {"mixer_settings", "input_features", "head", "outputs", "spheres", "pooling"}
MODEL_KEYS = [key for key in ModelConfig.model_fields if key not in _NOT_SETTABLE]


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE pairs. Values stay text unless TOML reads them as a number, a boolean or a list."""
    values = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise PocketError(f"--set {assignment}: write it as KEY=VALUE")
        try:
            values[key] = tomllib.loads(f"value = {value}")["value"]
        except (ValueError, RecursionError):
            values[key] = None if value == "null" else value
    return values


def parse_sweeps(sweeps: Iterable[str]) -> dict[str, list[Any]]:
    """KEY=A,B,C entries."""
    values: dict[str, list[Any]] = {}
    for sweep in sweeps:
        key, equals, listed = (part.strip() for part in sweep.partition("="))
        if not equals:
            raise PocketError(f"--vary {sweep}: write it as KEY=A,B")
        values.setdefault(key, []).extend(
            parse_assignments([f"{key}={value}"])[key] for value in listed.split(",")
        )
    return values


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        flat.update(
            {f"{key}.{inner}": item for inner, item in value.items()}
            if isinstance(value, dict)
            else {key: value}
        )
    return flat


def read_settings(path: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(Path(path)))
    except (ValueError, RecursionError) as error:
        raise PocketError(f"{path} is not valid TOML ({error}): mend that, and put text in quotes") from None


def has_budget(values: Mapping[str, Any]) -> bool:
    return any(values.get(key) is not None for key in BUDGETS)


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win: a plain key over an earlier `mixer.key` too, and a budget over one of any kind."""
    merged: dict[str, Any] = {}
    for layer in map(flattened, layers):
        if any(layer.get(key) for key in BUDGETS):
            merged = {key: value for key, value in merged.items() if key not in BUDGETS}
        merged = {key: value for key, value in merged.items() if key.partition(".")[2] not in layer} | layer
    return merged


def with_preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """The preset that `given` names, overridden by the rest of `given`."""
    given = dict(given)
    name = given.pop("preset", None)
    if name is None:
        return given
    if not isinstance(name, str) or name not in PRESETS:
        raise PocketError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return over_defaults(PRESETS[name], given)


def over_defaults(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults for mixers that the model lacks are dropped."""
    merged = layered(defaults, given)
    known = known_keys(merged)
    return {key: value for key, value in merged.items() if key in flattened(given) or key in known}


def given_settings(
    config: str | Path | None, assigned: Mapping[str, Any] | None, **flags: Any
) -> dict[str, Any]:
    """A preset, then a file, then assignments, then whichever flags are not None."""
    named = {key: value for key, value in flags.items() if value is not None}
    return with_preset(layered(read_settings(config) if config else {}, assigned or {}, named))


def _mixer_keys(values: Mapping[str, Any]) -> dict[str, list[str]]:
    pattern = ModelConfig.parse({"mixer": values["mixer"]} if "mixer" in values else {}).mixer
    return {name: list(mixer_entry(name).settings.model_fields) for name in pattern}


def known_keys(values: Mapping[str, Any]) -> list[str]:
    of_mixers = [
        form for name, keys in _mixer_keys(values).items() for key in keys for form in (key, f"{name}.{key}")
    ]
    return [*MODEL_KEYS, *TrainingConfig.model_fields, *of_mixers]


def build_run(values: Mapping[str, Any]) -> RunConfig:
    """A plain key goes to every part that has it; `mixer.key` goes to that mixer alone."""
    known, mixer_keys = known_keys(values), _mixer_keys(values)
    for key in values:
        if key not in known:
            if owners := [name for name in mixer_names() if key in mixer_entry(name).settings.model_fields]:
                raise PocketError(
                    f"setting {key!r} belongs to {', '.join(owners)} layers: add one, or leave it out"
                )
            hint = suggestion(key, known)
            raise PocketError(
                f"unknown setting {key!r}{hint} for a model of {' and '.join(mixer_keys)} "
                "layers; "
                + (
                    "check its spelling"
                    if hint
                    else f"choose from {', '.join(sorted({name for name in known if '.' not in name}))}"
                )
            )
    mixers = {
        name: {key: values[form] for key in keys for form in (key, f"{name}.{key}") if form in values}
        for name, keys in mixer_keys.items()
    }
    model = ModelConfig.parse(
        {key: values[key] for key in MODEL_KEYS if key in values} | {"mixer_settings": mixers}
    )
    training = TrainingConfig.parse(
        {key: values[key] for key in TrainingConfig.model_fields if key in values}
    )
    return RunConfig(model=model.resolved(), training=training).checked()


def model_settings(model: ModelConfig) -> dict[str, Any]:
    """The flat settings that build this model."""
    return model.model_dump(mode="json", include=set(MODEL_KEYS)) | flattened(model.mixer_settings)


def run_settings(run: RunConfig) -> dict[str, Any]:
    """The flat settings that build this run."""
    return model_settings(run.model) | run.training.model_dump(mode="json")


def changed_by(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The resolved settings that differ once `given` is laid over a full set."""
    known = known_keys({**base, **given})
    kept = {key: value for key, value in base.items() if key in known}
    after = run_settings(build_run(layered(kept, given)))
    return {key: value for key, value in after.items() if key in base and base[key] != value}
