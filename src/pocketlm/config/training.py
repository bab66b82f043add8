"""How a model is trained."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from ..errors import PocketError
from .base import Settings, Share, Size
from .model import ModelConfig

Fraction = Annotated[float, Field(ge=0, le=1)]
_OF_SUBTREES = ("partition_depth", "slice_positions", "node_weight", "entropy_weight", "ancestor_gradient")


class TrainingConfig(Settings):
    time: PositiveFloat | None = None  # seconds spent in training steps
    steps: PositiveInt | None = None
    tokens: PositiveInt | None = None
    max_epochs: PositiveFloat | None = None  # the run ends here if the budget lasts that long
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    tokenizer: str = "bpe"
    valid_fraction: Annotated[float, Field(gt=0, le=0.5)] | None = None
    split: Literal["spread", "tail"] = "spread"
    text_limit: PositiveInt | None = None  # characters to train on, sampled across the corpus
    stream: bool | None = None  # through the token store; by default, if the corpus is large
    batch_size: Size = 8
    accumulate: Size = 1  # parts of a step that a process takes in turn, to save memory
    short_rows: Fraction = 0.0  # the share of the run that trains on shorter rows, and more of them
    optimizer: Literal["muon", "adamw", "rmsprop"] = "muon"
    learning_rate: PositiveFloat = 0.02
    adam_rate_scale: PositiveFloat = 1.0  # under Muon, the rate of everything but the blocks' matrices
    momentum: Share = 0.9
    beta2: Share = 0.99  # of AdamW and RMSProp
    weight_decay: NonNegativeFloat = 0.0
    embedding_decay: NonNegativeFloat = 0.0
    token_dropout: Share = 0.0  # input tokens replaced by random ones
    clip: PositiveFloat | None = None
    warmup: Fraction = 0.01
    cooldown: Fraction = 0.7
    cooldown_shape: Literal["linear", "cosine"] = "linear"
    keep_best: bool = False  # end with the weights that validated best, not the last
    checkpoint_seconds: PositiveFloat = 60.0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    kernels: Literal["auto", "portable"] = "auto"
    compile: bool = False
    cuda_graphs: bool = False
    # Training on a trie as deep as the context.
    schedule: Literal["windows", "subtrees", "fresh"] = "windows"
    partition_depth: Annotated[int, Field(ge=0)] = 1
    slice_positions: Annotated[int, Field(ge=16, le=2**20)] = 12_288
    node_weight: Literal["mass", "sqrt", "log", "uniform"] = "mass"
    entropy_weight: NonNegativeFloat = 0.0
    ancestor_gradient: Literal["exact", "truncated", "none"] = "exact"
    predecessors: Literal["mass", "uniform", "inverse", "occurrence", "empty", "random", "oracle"] = "mass"
    injection_rate: PositiveFloat = 0.01

    @property
    def needs_nodes(self) -> bool:
        return (self.node_weight, self.entropy_weight, self.ancestor_gradient) != ("mass", 0, "exact")

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if len([budget for budget in (self.time, self.steps, self.tokens) if budget]) > 1:
            raise ValueError("give one budget: time, steps or tokens")
        return self


class RunConfig(Settings):
    model: ModelConfig
    training: TrainingConfig

    def checked(self) -> Self:
        """Refuse trie settings that would do nothing, or not what they say."""
        model, training = self.model, self.training
        on_trie = training.schedule != "windows"
        by_subtree = training.schedule == "subtrees"
        injected = model.injection != "none"
        attention = model.mixer_settings.get("attention", {}).get("mixer_dim")
        tuned = [
            key for key in _OF_SUBTREES if getattr(training, key) != TrainingConfig.model_fields[key].default
        ]
        faults = {
            "a model with an injection trains only on plain text with schedule=subtrees: set that": (
                injected and not by_subtree
            ),
            f"{''.join(tuned[:1])} needs schedule=subtrees: set that, or leave it out": tuned
            and not by_subtree,
            "accumulate needs schedule=windows: leave one out": (training.accumulate > 1 and on_trie),
            "cuda_graphs goes with neither compile nor accumulate: leave one out": (
                training.cuda_graphs and (training.compile or training.accumulate > 1)
            ),
            "predecessors needs an injection: set one": training.predecessors != "mass" and not injected,
            "a trie takes neither token_dropout nor compile: set them to 0 and false": (
                on_trie and (training.token_dropout or training.compile)
            ),
            "partition_depth passes the context: lower it": by_subtree
            and training.partition_depth > model.context,
            "ancestor_gradient needs attention alone, and merged windows: leave it out": (
                training.ancestor_gradient != "exact"
                and (set(model.mixer) != {"attention"} or training.predecessors == "occurrence")
            ),
            "injection=slot needs attention layers whose mixer_dim is the width: add one": (
                model.injection == "slot" and attention != model.width
            ),
        }
        for message, found in faults.items():
            if found:
                raise PocketError(message)
        return self
