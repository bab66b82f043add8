"""Settings of the mixers whose state is a matrix for each head."""

from typing import Annotated, ClassVar, Self

from pydantic import Field

from ..errors import PocketError
from .base import MixerSettings, Size

NORM_EPS = 1e-6
Rule = tuple[tuple[float, float, float], ...]


class MemorySettings(MixerSettings):
    # The gates keep, shift and write are the first row, plus each later row times the sigmoid of a logit.
    RULE: ClassVar[Rule]
    ERASES: ClassVar[bool] = False

    mixer_dim: Size | None = None  # heads * head size; the model's width by default
    heads: Size | None = None
    state_size: Annotated[int, Field(ge=1, le=1024)] = 32  # of a head's queries and keys

    def resolved(self, width: int) -> Self:
        inner = self.mixer_dim or width
        fitting = (count for count in range(1, inner + 1) if inner % count == 0)
        heads = self.heads or min(fitting, key=lambda count: abs(inner // count - 32))
        if inner % heads:
            raise PocketError(f"mixer_dim ({inner}) must be a multiple of heads ({heads})")
        return self.model_copy(update={"mixer_dim": inner, "heads": heads})

    @property
    def shape(self) -> tuple[int, int, int]:
        """Heads, key size and value size, once resolved."""
        assert self.mixer_dim and self.heads
        return self.heads, self.state_size, self.mixer_dim // self.heads


class LinearSettings(MemorySettings):
    RULE = ((1, 0, 1),)


class GatedMemorySettings(MemorySettings):
    FIRST_LOGITS: ClassVar[
        tuple[tuple[float, float], ...]
    ]  # each logit's bias, from the first head to the last

    taps: Annotated[int, Field(ge=2, le=64)] = 4


class SelectiveSettings(GatedMemorySettings):
    RULE = ((1, 0, 0), (-1, 1, 1))
    FIRST_LOGITS = ((-3.0, 0.0),)

    state_size: Annotated[int, Field(ge=1, le=1024)] = 16


class DeltaSettings(GatedMemorySettings):
    RULE = ((0, 0, 0), (1, 0, 0), (0, 0, 1))
    ERASES = True
    FIRST_LOGITS = ((6.0, 2.0), (0.0, 0.0))
