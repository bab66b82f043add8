"""What all settings share: unknown keys are refused, and every fault is one line that names its key."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from ..errors import PocketError

Size = Annotated[int, Field(ge=1, le=65_536)]
Scale = Annotated[float, Field(gt=0, le=1e30)]  # kernels take float32
Share = Annotated[float, Field(ge=0, lt=1)]


def suggestion(word: str, known: list[str]) -> str:
    return "".join(f" (did you mean {close}?)" for close in difflib.get_close_matches(word, known, 1))


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("it is not a switch")
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            key, reason = (
                ".".join(part for part in fault["loc"] if isinstance(part, str)),
                fault["msg"].removeprefix("Value error, "),
            )
            if fault["type"] == "missing":
                raise PocketError(f"setting {key} is missing") from None
            if fault["type"] == "extra_forbidden":
                raise PocketError(
                    f"unknown setting {key!r}{suggestion(key, list(cls.model_fields))}"
                ) from None
            if not key:
                raise PocketError(reason) from None
            raise PocketError(
                f"setting {key} = {fault['input']!r}: {reason[0].lower()}{reason[1:]}"
            ) from None


class MixerSettings(Settings):
    """Subclass this to give a mixer settings. They reach its constructor as keywords."""

    def resolved(self, width: int) -> Self:
        """These settings with every size that follows from the model's width filled in."""
        return self
