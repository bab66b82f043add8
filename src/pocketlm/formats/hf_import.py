"""Open a Hugging Face language model as one of ours."""

import json
from pathlib import Path
from typing import Any

from ..config.model import MAX_CONTEXT, ModelConfig
from ..data.tokenizer import Tokenizer
from ..data.tokenizer_kinds import parse_tokenizer
from ..errors import PocketError
from .files import damaged
from .graphs import foreign_part, joined_tensors
from .hub import read_json, read_weights
from .stored import StoredModel

OWN_TYPE = "pocketlm"  # the `model_type` of an export that no stock graph holds


def _lfm2_settings(record: dict[str, Any]) -> dict[str, Any]:
    hidden, layers = record.get("block_ff_dim") or record["intermediate_size"], record["num_hidden_layers"]
    if record.get("block_auto_adjust_ff_dim", True):
        hidden, multiplier = int(2 * hidden / 3), record.get("block_ffn_dim_multiplier", 1)
        if multiplier is not None:
            hidden = int(multiplier * hidden)
            hidden += -hidden % record.get("block_multiple_of", 256)
    attending = record.get("full_attn_idxs")
    kinds = record.get("layer_types") or [
        "full_attention" if attending is None or at in attending else "conv" for at in range(min(layers, 256))
    ]
    return {"feed_forward_width": hidden, "mixer": [kind.removeprefix("full_") for kind in kinds]}


def _config(record: dict[str, Any], folder: Path) -> ModelConfig:
    kind, lfm2 = record["model_type"], record["model_type"] == "lfm2"
    rope = record.get("rope_parameters") or record.get("rope_scaling") or {}
    lacking = {
        f"the {kind} graph": kind not in ("llama", "qwen3", "lfm2"),
        "scaled rotary positions": rope.get("rope_type", rope.get("type", "default")) != "default",
        "partly rotary heads": (record | rope).get("partial_rotary_factor", 1) != 1,
        f"the activation {record.get('hidden_act')}": record.get("hidden_act", "silu")
        not in ("silu", "swish"),
        "biases": any(record.get(f"{layer}_bias") for layer in ("attention", "mlp", "conv")),
        "a sliding window": record.get("use_sliding_window")
        or "sliding_attention" in (record.get("layer_types") or ()),
        "quantised weights": record.get("quantization_config"),
    }
    if part := next((name for name, found in lacking.items() if found), None):
        raise PocketError(
            f"{folder} has {part}, which pocketlm lacks: give a plain llama, qwen3 or lfm2 model"
        )
    width, heads = record["hidden_size"], record["num_attention_heads"]
    eps = record.get("norm_eps", 1e-5) if lfm2 else record.get("rms_norm_eps", 1e-6)
    attention = {
        "heads": heads,
        "kv_heads": record.get("num_key_value_heads") or heads,
        "mixer_dim": heads * (record.get("head_dim") or (128 if kind == "qwen3" else width // heads)),
        "qk_norm": kind != "llama",
        "qk_norm_eps": eps,
        "rotary_base": rope.get("rope_theta") or record.get("rope_theta") or (1e6 if lfm2 else 1e4),
    }
    settings = {
        "vocab_size": record["vocab_size"],
        "context": min(record["max_position_embeddings"], MAX_CONTEXT),
        "width": width,
        "layers": record["num_hidden_layers"],
        "mixer": "attention",
        "mixer_settings": {"attention": attention, "conv": {"taps": record.get("conv_L_cache", 3)}},
        "norm_eps": eps,
        "feed_forward_width": record.get("intermediate_size"),
        "tied": record.get("tie_embedding", record.get("tie_word_embeddings", lfm2)),
    }
    config = ModelConfig.parse(settings | (_lfm2_settings(record) if lfm2 else {})).resolved()
    if part := foreign_part(config):
        raise PocketError(f"{folder} has {part}, which its graph does not allow: give another model")
    return config


def _tokenizer(folder: Path, record: dict[str, Any], size: int) -> Tokenizer:
    if not (path := folder / "tokenizer.json").exists():
        raise PocketError(f"{folder} has no tokenizer.json: save its tokenizer there with save_pretrained")
    spec, settings = read_json(path), read_json(folder / "tokenizer_config.json", {})
    added = {token["content"]: token["id"] for token in spec.get("added_tokens", ())}

    def special(role: str) -> int | None:
        name, listed = settings.get(f"{role}_token"), record.get(f"{role}_token_id")
        if name is not None or (role == "bos" and settings.get("eos_token")):
            return added.get(name["content"] if isinstance(name, dict) else name)
        return listed[0] if isinstance(listed, list) else listed

    start, end = special("bos"), special("eos")
    if end is None:
        raise PocketError(f"{folder} names no end-of-text token: set eos_token in tokenizer_config.json")
    whole = {"size": size, "start": end if start is None else start, "end": end, "tokenizer": spec}
    whole["chat_template"] = settings.get("chat_template")
    return parse_tokenizer("imported", json.dumps(whole).encode(), path)


def read_hugging_face(folder: Path) -> StoredModel:
    record = read_json(folder / "config.json")
    try:
        own = record["model_type"] == OWN_TYPE
        config = ModelConfig.parse(record["model"]) if own else _config(record, folder)
        tokenizer, theirs = _tokenizer(folder, record, config.vocab_size), read_weights(folder)
        if own:
            tensors = {name.removeprefix("backbone."): value for name, value in theirs.items()}
        else:
            tensors = joined_tensors(config, theirs)
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise damaged(folder, f"it has no {error}" if isinstance(error, KeyError) else error) from None
    return StoredModel(folder, config, tokenizer, tensors, packed=False)
