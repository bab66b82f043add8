"""A backbone of any mixers as a Transformers causal language model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from ..config.model import ModelConfig
from ..kernels import ops
from ..nn import Backbone, Layout
from .hf_config import PocketlmConfig


@dataclass
class _Memory:
    """The rows that `generate` has fed so far, and the state after them.

    A row finds its state by its tokens, so beams need none of Transformers' changing cache classes.
    """

    rows: Tensor | None = None
    state: Any = None

    def recall(self, rows: Tensor) -> tuple[int, Any]:
        if self.rows is None or rows.shape[1] <= (known := self.rows.shape[1]):
            return 0, None
        if torch.equal(rows[:, :known], self.rows):
            return known, self.state
        found, origins = (rows[:, None, :known] == self.rows).all(2).max(1)
        return (
            (known, tree_map_only(Tensor, lambda part: part[origins], self.state))
            if found.all()
            else (0, None)
        )


class PocketlmForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = PocketlmConfig
    base_model_prefix = "backbone"

    def __init__(self, config: PocketlmConfig) -> None:
        super().__init__(config)
        with torch.device("cpu"):  # the mixers compute their first values, which the meta device cannot
            self.backbone = Backbone(ModelConfig.parse(config.model))
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        pass

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.backbone.embedding

    def generate(self, *arguments: Any, **options: Any) -> Any:
        return super().generate(*arguments, memory=_Memory(), **options)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, memory: Any = None, **_: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": attention_mask, "memory": memory}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        memory: _Memory | None = None,
        **_: Any,
    ) -> CausalLMOutput:
        """A masked token is a document by itself, so padding on either side changes nothing."""
        masked = torch.zeros_like(input_ids).bool() if attention_mask is None else attention_mask == 0
        starts, rows = masked.clone(), input_ids.masked_fill(masked, -1)
        starts[:, 1:] |= masked[:, :-1]
        known, state = memory.recall(rows) if memory else (0, None)
        layout = Layout.packed(starts[:, known:]) if starts[:, known:].any() else None
        logits, state = self.backbone(input_ids[:, known:], state, layout)
        if memory:
            memory.rows, memory.state = rows, state
        if labels is None:
            return CausalLMOutput(logits=logits)
        loss = ops.cross_entropy(logits[:, :-1], labels[:, 1:]).sum() / (labels[:, 1:] >= 0).sum()
        return CausalLMOutput(loss=loss, logits=logits)


AutoModelForCausalLM.register(PocketlmConfig, PocketlmForCausalLM, exist_ok=True)
