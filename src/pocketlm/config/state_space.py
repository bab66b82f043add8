"""Settings of the time-invariant state-space mixers."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field

from ..errors import PocketError
from .base import MixerSettings, Size

Stepping = Literal["exact", "balanced", "lite"]
Tokens = Annotated[float, Field(ge=0.05, le=10_000)]


class Parts(NamedTuple):
    """What stands around the core, in order from input to output."""

    projections: bool
    input_gate: bool = False
    activation: bool = False
    output_gate: bool = False
    mix: bool = False
    gain: float | None = None  # its starting value
    stepping: Stepping = "exact"


class StateSpaceSettings(MixerSettings):
    mixer_dim: Size | None = None  # channels of the core; the model's width by default
    state_size: Annotated[int, Field(ge=1, le=4096)] = 32
    shift: Literal["none", "scalar", "channel"] = "channel"
    path: Literal["auto", "scan", "fft", "transfer"] = "auto"
    activation: bool = True
    output_gate: bool = True

    def resolved(self, width: int) -> Self:
        return self.model_copy(update={"mixer_dim": self.mixer_dim or width})

    def parts(self, width: int) -> Parts:
        return Parts(projections=True, activation=self.activation, output_gate=self.output_gate)


class GammaSettings(StateSpaceSettings):
    variant: Literal["baseline", "minimal", "enhanced"] = "enhanced"
    discretisation: Literal["euler", "bilinear", "zoh"] | None = None  # Euler for the baseline, else bilinear
    input_gate: bool = True
    stepping: Stepping = "exact"

    def resolved(self, width: int) -> Self:
        if self.variant != "enhanced" and self.stepping != "exact":
            raise PocketError(
                f"stepping {self.stepping} needs the enhanced variant, not {self.variant}: leave it out"
            )
        method = self.discretisation or ("euler" if self.variant == "baseline" else "bilinear")
        return super().resolved(width).model_copy(update={"discretisation": method})

    def parts(self, width: int) -> Parts:
        projections = self.mixer_dim not in (None, width)
        if self.variant != "enhanced":
            return Parts(projections, gain=1.0 if self.variant == "minimal" else None)
        return Parts(
            projections, self.input_gate, self.activation, self.output_gate, True, 0.1, self.stepping
        )


class DplrSettings(StateSpaceSettings):
    rank: Annotated[int, Field(ge=1, le=4096)] = 1
    shortest_memory: Tokens = 1.0  # the time scales that training starts from
    longest_memory: Tokens = 1000.0
