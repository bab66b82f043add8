"""Write a model as a folder that Transformers loads."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.numpy

from ..config.model import ModelConfig
from .files import Tensors, json_bytes, replacing
from .graphs import attention_of, conv_of, graph_of
from .hf_import import OWN_TYPE
from .stored import StoredModel
from .vocabulary import library_tokenizer

_ON_THE_CARD = ("steps", "train_seconds", "epochs", "bits_per_byte", "valid_bytes", "backend")


def _stock_config(config: ModelConfig) -> dict[str, Any]:
    graph, attention = graph_of(config), attention_of(config)
    heads, kv_heads, size = attention.shape
    shared = {
        "architectures": [f"{graph.capitalize()}ForCausalLM"],
        "model_type": graph,
        "intermediate_size": config.hidden_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "rope_theta": attention.rotary_base,
        "tie_word_embeddings": config.tied,
    }
    if graph != "lfm2":
        return shared | {"head_dim": size, "rms_norm_eps": config.norm_eps, "hidden_act": "silu"}
    kinds = ["conv" if mixer == "conv" else "full_attention" for mixer in config.layer_mixers]
    conv = {"conv_L_cache": conv_of(config).taps, "conv_bias": False, "layer_types": kinds}
    return shared | conv | {"norm_eps": config.norm_eps, "block_auto_adjust_ff_dim": False}


def _card(stored: StoredModel, run: dict[str, Any], stock: bool, parameters: int) -> str:
    """Nothing in it comes from the user's paths or text."""
    config, result = stored.config, run.get("result") or {}
    facts = {
        "parameters": f"{parameters:,}",
        "layers": ", ".join(config.layer_mixers),
        "width": config.width,
        "context": config.context,
        "weights": "ternary" if config.ternary else "float",
        "tokenizer": f"{stored.tokenizer.kind}, {len(stored.tokenizer):,} tokens",
    } | {key: round(v, 4) if isinstance(v, float) else v for key, v in result.items() if key in _ON_THE_CARD}
    notes = [
        "`bits_per_byte` is on text that was held out from training." * ("bits_per_byte" in facts),
        "The weights are ternary, stored as floats. Transformers does not round the activations as training "
        "did, so its logits differ slightly from pocketlm's." * (stock and config.ternary),
        "It was fine-tuned from another model, whose licence applies."
        * (stored.tokenizer.kind == "imported"),
    ]
    lines = [
        *(
            "---",
            "library_name: transformers",
            "pipeline_tag: text-generation",
            "tags: [pocketlm]",
            "---",
            "",
        ),
        *(
            "# A small language model",
            "",
            "Made with pocketlm. It continues text in the style of its corpus.",
        ),
        *("", "| Fact | Value |", "|---|---|"),
        *(f"| {key.replace('_', ' ')} | {value} |" for key, value in facts.items()),
        *(f"\n{note}" for note in notes if note),
        *("", "```python", *([] if stock else ["import pocketlm  # it registers this model's type"])),
        *("from transformers import AutoModelForCausalLM, AutoTokenizer", ""),
        'model, tokenizer = AutoModelForCausalLM.from_pretrained("."), AutoTokenizer.from_pretrained(".")',
        'ids = model.generate(**tokenizer("Once", return_tensors="pt"), max_new_tokens=20)',
        "print(tokenizer.decode(ids[0]))",
        *("```", ""),
    ]
    return "\n".join(lines)


def save_hugging_face(
    folder: Path, stored: StoredModel, tensors: Tensors, run: dict[str, Any], stock: bool
) -> dict[str, Any]:
    config, tokenizer, library = stored.config, stored.tokenizer, library_tokenizer(stored.tokenizer)
    own = {
        "architectures": ["PocketlmForCausalLM"],
        "model_type": OWN_TYPE,
        "model": config.model_dump(mode="json"),
    }
    ids = {"bos_token_id": tokenizer.start_of_text, "eos_token_id": tokenizer.end_of_text}
    record = (_stock_config(config) if stock else own) | ids
    record |= {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
    }
    record |= {"max_position_embeddings": config.context, "dtype": "float32", "pad_token_id": None}
    start, end = map(library.id_to_token, ids.values())
    tokenizer_settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{"bos_token": start, "eos_token": end, "pad_token": end, "padding_side": "left"},
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": config.context,
        "clean_up_tokenization_spaces": False,
    } | ({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {})
    files = {
        "model.safetensors": safetensors.numpy.save(tensors, {"format": "pt"}),
        "tokenizer.json": library.to_str().encode(),
        "tokenizer_config.json": json_bytes(tokenizer_settings),
        "generation_config.json": json.dumps(ids | {"pad_token_id": tokenizer.end_of_text}).encode(),
        "README.md": _card(stored, run, stock, sum(tensor.size for tensor in tensors.values())).encode(),
        "config.json": json_bytes(record),
    }
    with ExitStack() as written:  # none takes its place until all are whole, and config.json does so last
        for name, content in reversed(files.items()):
            written.enter_context(replacing(folder / name)).write_bytes(content)
        (folder / "config.json").unlink(missing_ok=True)  # so that a mix of old and new files never loads
    return {"graph": record["model_type"], "bytes": sum(map(len, files.values()))}
