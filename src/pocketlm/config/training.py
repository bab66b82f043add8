"""How a model is trained."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from .base import Settings, Share, Size
from .model import ModelConfig

Fraction = Annotated[float, Field(ge=0, le=1)]


class TrainingConfig(Settings):
    time: PositiveFloat | None = None  # seconds spent in training steps
    steps: PositiveInt | None = None
    tokens: PositiveInt | None = None
    max_epochs: PositiveFloat | None = None  # the run ends here if the budget lasts that long
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    tokenizer: str = "bpe"
    valid_fraction: Annotated[float, Field(gt=0, le=0.5)] | None = None
    text_limit: PositiveInt | None = None  # characters to train on, sampled across the corpus
    batch_size: Size = 8
    short_rows: Fraction = 0.0  # the share of the run that trains on shorter rows, and more of them
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: PositiveFloat = 0.02
    adam_rate_scale: PositiveFloat = 1.0  # under Muon, the rate of everything but the blocks' matrices
    momentum: Share = 0.9
    weight_decay: NonNegativeFloat = 0.0
    embedding_decay: NonNegativeFloat = 0.0
    token_dropout: Share = 0.0  # input tokens replaced by random ones
    clip: PositiveFloat | None = None
    warmup: Fraction = 0.01
    cooldown: Fraction = 0.7
    keep_best: bool = False  # end with the weights that validated best, not the last
    checkpoint_seconds: PositiveFloat = 60.0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    kernels: Literal["auto", "portable"] = "auto"
    compile: bool = False

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if len([budget for budget in (self.time, self.steps, self.tokens) if budget]) > 1:
            raise ValueError("give one budget: time, steps or tokens")
        return self


class RunConfig(Settings):
    model: ModelConfig
    training: TrainingConfig
