"""The shape of a model."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from .base import Scale, Settings, Share, Size
from .mixers import MixerSettings, mixer_entry

MAX_CONTEXT = 2**20
MAX_VOCABULARY = 2**20


def _as_list(pattern: Any) -> Any:
    return [name.strip() for name in pattern.split(",")] if isinstance(pattern, str) else pattern


class ModelConfig(Settings):
    vocab_size: Annotated[int, Field(ge=1, le=MAX_VOCABULARY)] = 257
    context: Annotated[int, Field(ge=1, le=MAX_CONTEXT)] = 256
    width: Size = 128
    layers: Annotated[int, Field(ge=1, le=256)] = 3
    # A pattern that repeats over the layers.
    mixer: Annotated[tuple[str, ...], BeforeValidator(_as_list), Field(min_length=1)] = ("conv", "attention")
    mixer_settings: dict[str, dict[str, Any]] = Field(default_factory=dict)
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: Scale = 1e-5
    feed_forward: Literal["swiglu", "gelu", "relu", "none"] = "swiglu"
    feed_forward_width: Size | None = None  # twice the width for SwiGLU, otherwise four times
    bias: bool = False
    tied: bool = True
    added_positions: Literal["none", "learned", "sinusoidal", "golden"] = "none"
    embedding_scale: Scale = 1.0
    dropout: Share = 0.0
    ternary: bool = False
    injection: Literal["none", "add", "learned", "slot"] = "none"  # of the window before, in cap recurrence
    injection_scale: Scale = 1.0
    input_features: Size | None = None  # continuous input instead of tokens
    head: Literal["next_token", "regression", "class", "embedding"] = "next_token"
    outputs: Size | None = None  # of any head but next_token
    spheres: Size = 1  # an embedding is so many unit vectors side by side
    pooling: Literal["none", "last", "mean"] = "none"

    @model_validator(mode="after")
    def _head_fits(self) -> Self:
        if (self.head == "next_token") != (self.outputs is None):
            raise ValueError("set outputs for a regression, class or embedding head, and for no other")
        if self.head == "next_token" and (self.input_features or self.pooling != "none"):
            raise ValueError("a next_token head needs token input and no pooling")
        if (self.outputs or 1) % self.spheres:
            raise ValueError("outputs must be a multiple of spheres")
        return self

    @property
    def hidden_width(self) -> int:
        return self.feed_forward_width or self.width * (2 if self.feed_forward == "swiglu" else 4)

    @property
    def up_parts(self) -> tuple[int, ...]:
        """Rows of the matrices that feed the activation."""
        return (self.hidden_width,) * (2 if self.feed_forward == "swiglu" else 1)

    @property
    def rough_parameters(self) -> int:
        """For planning. It takes a mixer to be four square matrices, as the built-in ones are by default."""
        feed_forward = 0 if self.feed_forward == "none" else sum(self.up_parts) + self.hidden_width
        return self.width * (self.vocab_size + self.layers * (4 * self.width + feed_forward))

    @property
    def layer_mixers(self) -> list[str]:
        return [self.mixer[layer % len(self.mixer)] for layer in range(self.layers)]

    @property
    def uncompiled(self) -> list[str]:
        """The mixers that only PyTorch can run."""
        return [name for name in self.mixer if mixer_entry(name).step is None]

    @property
    def unbounded(self) -> bool:
        """Whether a sequence may go on past the context, at a constant cost a token."""
        return self.added_positions == self.injection == "none" and all(
            mixer_entry(name).unbounded for name in self.mixer
        )

    @property
    def stretches(self) -> bool:
        """Whether positions past the trained context have a meaning."""
        return self.added_positions in ("none", "golden")

    @property
    def history(self) -> int:
        """Tokens before a window that reach it through the injection."""
        return 0 if self.injection == "none" else 2 * self.context

    @property
    def pairs_a_token(self) -> float:
        """How many pairs of tokens attention gets through for the cost of all else about one token."""
        attending = sum(not mixer_entry(name).unbounded for name in self.layer_mixers)
        return self.rough_parameters / (4 * self.width * attending) if attending else math.inf

    def settings_of(self, mixer: str) -> MixerSettings:
        return mixer_entry(mixer).settings.parse(self.mixer_settings.get(mixer, {})).resolved(self.width)

    def resolved(self) -> Self:
        """With every derived size written out, so that a saved model never depends on a later default."""
        mixers = {name: self.settings_of(name).model_dump(mode="json") for name in self.mixer}
        return self.model_copy(update={"mixer_settings": mixers, "feed_forward_width": self.hidden_width})
