"""Settings of H4 attention."""

from typing import Annotated, Literal, Self

from pydantic import Field

from ..errors import PocketError
from .base import MixerSettings, Size

Search = Literal["auto", "tree", "dense"]
MAX_LOG_TEMPERATURE = 6.0


class H4Settings(MixerSettings):
    mixer_dim: Size | None = None  # heads * value size; the model's width by default
    heads: Size | None = None
    temperature: Annotated[float, Field(ge=0.01, le=400)] = 4.0  # where training starts
    roots: Literal["h4", "random"] = "h4"
    chamber_bonus: bool = True
    # The rest concern the runtime only.
    search: Search = "auto"
    top_k: Annotated[int, Field(ge=1, le=4096)] = 32
    far_field: bool = True

    def resolved(self, width: int) -> Self:
        inner = self.mixer_dim or width
        heads = self.heads or max(count for count in range(1, 9) if inner % count == 0)
        if inner % heads:
            raise PocketError(f"mixer_dim ({inner}) must be a multiple of heads ({heads})")
        return self.model_copy(update={"mixer_dim": inner, "heads": heads})

    @property
    def shape(self) -> tuple[int, int]:
        """Heads and value size, once resolved."""
        assert self.mixer_dim and self.heads
        return self.heads, self.mixer_dim // self.heads

    @property
    def parts(self) -> tuple[int, int, int]:
        """Rows of the query, key and value matrices."""
        heads, size = self.shape
        return 4 * heads, 4 * heads, heads * size
