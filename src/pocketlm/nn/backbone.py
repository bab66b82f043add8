"""The one model: an input, a stack of blocks and a head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..config.model import ModelConfig
from ..kernels.cpu.rotary import rotation_table
from ..kernels.geometry import fibonacci_extended, golden_positions
from ..kernels.head_loss import summed_loss
from ..kernels.layout import Layout
from ..kernels.portable import pick_rows
from .block import AddNorm, Block
from .injection import Injection


class BackboneState(NamedTuple):
    mixers: list[Any]
    seen: Tensor | None  # [batch]: tokens so far in each row's document, if positions are added


class Backbone(nn.Module):
    """Keeps the mixers' contract: (input, state, layout) to (output, state).

    The input is token ids [batch, time] or features [batch, time, input_features]. The output is
    [batch, time, outputs], or [batch, outputs] when pooled.
    """

    positions: Tensor | None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.embedding: nn.Linear | nn.Embedding
        if config.input_features:
            self.embedding = nn.Linear(config.input_features, width)
        else:
            self.embedding = nn.Embedding(config.vocab_size, width)
            nn.init.normal_(self.embedding.weight, std=0.5 / width**0.5)
        if config.added_positions == "learned":
            self.positions = nn.Parameter(0.02 * torch.randn(config.context, width))
        elif config.added_positions == "sinusoidal":
            table = rotation_table(config.context, width + width % 2, 10_000.0)[:, :width]
            self.register_buffer("positions", torch.tensor(table) / width**0.5)
        elif config.added_positions == "golden":
            self.register_buffer("positions", torch.tensor(golden_positions(config.context, width)))
        else:
            self.positions = None
        self.injection = None if config.injection == "none" else Injection(config)
        self.blocks = nn.ModuleList(Block(config, mixer) for mixer in config.layer_mixers)
        self.norm = AddNorm(config)
        tied = config.tied and config.head == "next_token"
        biased = config.bias or config.head != "next_token"
        self.head = None if tied else nn.Linear(width, config.outputs or config.vocab_size, biased)

    def forward(
        self, inputs: Tensor, state: BackboneState | None = None, layout: Layout | None = None
    ) -> tuple[Tensor, BackboneState]:
        layout = layout or Layout.plain(inputs.shape[0], inputs.shape[1], inputs.device)
        hidden, state = self.hidden(inputs, state, layout)
        return self.project(self._pooled(hidden, layout)), state

    def hidden(
        self, inputs: Tensor, state: BackboneState | None, layout: Layout, carried: Tensor | None = None
    ) -> tuple[Tensor, BackboneState]:
        """The normalised stream that the head reads. `carried` is for a model with an injection."""
        update, seen = self._embedded(inputs, None if state is None else state.seen, layout)
        if self.injection is not None:
            update, layout = self.injection(update, carried, layout)
        stream, states = None, []
        for index, block in enumerate(self.blocks):
            stream, update, after = block(
                stream, update, None if state is None else state.mixers[index], layout
            )
            states.append(after)
        return self.norm(stream, update)[1], BackboneState(states, seen)

    def project(self, hidden: Tensor) -> Tensor:
        out = functional.linear(hidden, self.embedding.weight) if self.head is None else self.head(hidden)
        if self.config.head != "embedding":
            return out
        points = functional.normalize(out.unflatten(-1, (self.config.spheres, -1)), dim=-1)
        return points.flatten(-2) / self.config.spheres**0.5

    def summed_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The head's cross-entropy, in memory that does not grow with rows times vocabulary."""
        head = self.embedding if self.head is None else self.head
        return summed_loss(hidden.flatten(0, -2), head.weight, getattr(head, "bias", None), targets.flatten())

    def _embedded(self, inputs: Tensor, seen: Tensor | None, layout: Layout) -> tuple[Tensor, Tensor | None]:
        embedded = self.embedding(inputs).to(self.embedding.weight.dtype)
        if self.config.embedding_scale != 1:
            embedded = embedded * self.config.embedding_scale
        if self.positions is None:
            return embedded, None
        places = layout.positions(seen)
        counts = torch.cat(
            [(torch.zeros_like(layout.last) if seen is None else seen)[:, None], places + 1], 1
        )
        table, may_pass = self.positions, seen is not None or inputs.shape[1] > len(self.positions)
        if (
            self.config.added_positions == "golden"
            and may_pass
            and (needed := int(places.max()) + 1) > len(table)
        ):
            table = torch.from_numpy(fibonacci_extended(table.float().cpu().numpy(), needed)).to(table)
        return embedded + functional.embedding(places, table), counts.gather(1, layout.last[:, None] + 1)[
            :, 0
        ]

    def _pooled(self, hidden: Tensor, layout: Layout) -> Tensor:
        if self.config.pooling == "last":
            return pick_rows(hidden, layout.last[:, None])[:, 0]
        if self.config.pooling == "mean":
            kept = layout.sees(layout.last[:, None]).mT
            return (hidden * kept).sum(1) / kept.sum(1).clamp(min=1)
        return hidden

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())
