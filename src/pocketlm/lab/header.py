"""What a person says about an experiment. It lives in `experiment.toml`, which is theirs to edit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BeforeValidator, Field

from ..config.base import Settings
from ..errors import PocketError

Texts = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
_PREFACE = """\
# Yours to edit; `pocketlm report` reads it. Left out, status, outcome, answer and headline follow the runs.
# status = "planned", "active" or "concluded"
# outcome = "positive", "negative", "mixed", "inconclusive" or "n/a"
# headline lists up to three arms; related and superseded_by name other experiments' folders.
"""


class Header(Settings):
    format_version: Literal[1] = 1
    title: str = ""
    question: str = ""
    answer: str = ""
    kind: Literal["experiment", "diagnostic", "baseline", "design", "infrastructure"] = "experiment"
    status: Literal["planned", "active", "concluded"] | None = None
    outcome: Literal["positive", "negative", "mixed", "inconclusive", "n/a"] | None = None
    headline: Annotated[Texts, Field(max_length=3)] = ()
    topics: Texts = ()
    caveats: Texts = ()
    related: Texts = ()
    superseded_by: Texts = ()
    notes: str = ""  # Markdown

    @classmethod
    def from_file(cls, values: Mapping[str, Any], path: Path) -> Self:
        try:
            return cls.parse(values)
        except PocketError as error:
            raise PocketError(f"{path}: {error}") from None

    def to_bytes(self) -> bytes:
        values = self.model_dump(include=set(Header.model_fields), exclude_none=True)
        return (_PREFACE + tomli_w.dumps(values, multiline_strings=True)).encode(errors="replace")
