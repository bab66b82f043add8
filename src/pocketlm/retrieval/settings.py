"""The settings that a caller gives, over those that an index was built with."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.retrieval import AUTO, FIXED_BY_THE_INDEX, NONE, STAGES, SearchSettings
from ..errors import PocketError
from ..formats.hub import is_hub_name

Stage = str | os.PathLike[str] | None


def given_settings(assigned: Mapping[str, Any] | None, keywords_only: bool, **flags: Any) -> dict[str, Any]:
    given = dict.fromkeys(STAGES if keywords_only else (), NONE) | dict(assigned or {})
    given |= {key: value for key, value in flags.items() if value is not None}
    for stage in given.keys() & STAGES:
        name = str(given[stage])
        if name.lower() in (AUTO, NONE):
            given[stage] = name.lower()
        elif Path(name).exists():
            given[stage] = str(Path(name).resolve())  # it must still be found from another folder
        elif not is_hub_name(name):
            raise PocketError(
                f"there is no {stage} at {name}: give a model's path, a Hugging Face OWNER/NAME, or none"
            )
    SearchSettings.parse(given)
    return given


def over_stored(stored: Mapping[str, Any], given: Mapping[str, Any], path: Path) -> SearchSettings:
    settings, before = SearchSettings.parse({**stored, **given}), SearchSettings.parse(stored)
    for key in FIXED_BY_THE_INDEX:
        if getattr(settings, key) != getattr(before, key):
            raise PocketError(
                f"{path} was built with {key} = {getattr(before, key)!r}: leave it out, "
                "or index again with --overwrite"
            )
    return settings
