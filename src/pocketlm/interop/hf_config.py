"""Importing this registers the `pocketlm` model type with Transformers."""

import importlib
from typing import Any

from transformers.configuration_utils import PretrainedConfig
from transformers.models.auto.configuration_auto import AutoConfig


class PocketlmConfig(PretrainedConfig):
    model_type = "pocketlm"

    def __init__(self, model: dict[str, Any] | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self.model = model or {}
        if model:  # only now, as the model's classes are slow to import
            importlib.import_module(".hf_model", __package__)


AutoConfig.register(PocketlmConfig.model_type, PocketlmConfig, exist_ok=True)
