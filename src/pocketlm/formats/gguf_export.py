"""Write a model for llama.cpp."""

from pathlib import Path
from typing import Any

import numpy as np

from ..errors import PocketError
from ..extras import required
from .files import replacing
from .graphs import Part, attention_of, conv_of, foreign_part, graph_of, split_tensors
from .stored import StoredModel
from .vocabulary import gguf_vocabulary

DTYPES = ("f32", "f16", "q8_0")
_BLOCK, _TERNARY_BLOCK = 32, 256


def _type_of(part: Part, dtype: str) -> str:
    if not part.rows or part.ours.endswith(".taps"):
        return "F32"
    if part.ternary:
        return "TQ2_0" if part.columns % _TERNARY_BLOCK == 0 else "F16" if part.columns % _BLOCK else "Q4_0"
    return "F16" if dtype == "q8_0" and part.columns % _BLOCK else dtype.upper()


def _ternary_as_q4(values: np.ndarray) -> np.ndarray:
    """The library would scale a block's peak to -8, and clip the opposite sign to 7."""
    blocks = values.reshape(len(values), -1, _BLOCK)
    scales, codes = np.abs(blocks).max(2, keepdims=True).astype("<f2"), (np.sign(blocks) + 8).astype(np.uint8)
    nibbles = codes[..., : _BLOCK // 2] | codes[..., _BLOCK // 2 :] << 4
    return np.concatenate([scales.view(np.uint8), nibbles], 2).reshape(len(values), -1)


def _describe(writer: Any, stored: StoredModel) -> None:
    config, graph = stored.config, graph_of(stored.config)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.hidden_width)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    heads, kv_heads, size = attention_of(config).shape
    writer.add_head_count(heads)
    per_layer = [kv_heads * (mixer == "attention") for mixer in config.layer_mixers]
    writer.add_head_count_kv(per_layer if graph == "lfm2" else kv_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(size)
    writer.add_rope_freq_base(attention_of(config).rotary_base)
    if graph == "lfm2":
        writer.add_shortconv_l_cache(conv_of(config).taps)


def _add_tokenizer(writer: Any, stored: StoredModel) -> None:
    tokenizer, vocabulary = stored.tokenizer, gguf_vocabulary(stored.tokenizer)
    writer.add_tokenizer_model("gpt2" if vocabulary.split else "llama")
    writer.add_tokenizer_pre(vocabulary.split or "default")
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.kinds)
    if vocabulary.split:
        writer.add_token_merges(vocabulary.merges)
    else:
        writer.add_token_scores(vocabulary.scores)
    writer.add_bos_token_id(tokenizer.start_of_text)
    writer.add_eos_token_id(tokenizer.end_of_text)
    writer.add_add_bos_token(tokenizer.opens_prompts)
    writer.add_add_eos_token(False)
    writer.add_add_space_prefix(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def save_gguf(path: Path, stored: StoredModel, dtype: str | None) -> dict[str, Any]:
    """`dtype` is that of the matrices that are not ternary. Returns the graph and each tensor's type."""
    config, dtype = stored.config, (dtype or ("f16" if stored.config.ternary else "f32")).lower()
    if dtype not in DTYPES:
        raise PocketError(f"unknown dtype {dtype!r}: choose from {', '.join(DTYPES)}")
    if part_name := foreign_part(config):
        raise PocketError(
            f"llama.cpp cannot express {part_name}: export as hf or packed, or train without it"
        )
    gguf, graph, types = required("gguf"), graph_of(config), {}
    writer = gguf.GGUFWriter(None, graph)
    writer.add_name(path.stem)
    _describe(writer, stored)
    _add_tokenizer(writer, stored)
    for part, values in split_tensors(stored):
        kind = types[part.gguf] = _type_of(part, dtype)
        if graph == "llama" and part.gguf.endswith(("attn_q.weight", "attn_k.weight")):
            half = attention_of(config).shape[2] // 2  # it rotates neighbours, and we the two halves
            values = values.reshape(-1, 2, half, part.columns).swapaxes(1, 2).reshape(values.shape)
        values = values[:, 0] if values.ndim == 3 else values
        raw = gguf.GGMLQuantizationType[kind]
        data = _ternary_as_q4(values) if kind == "Q4_0" else gguf.quantize(values, raw)
        writer.add_tensor(part.gguf, data, raw_dtype=raw)
    main = types["blk.0.ffn_up.weight"]
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if main == "F32" else f"MOSTLY_{main}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    with replacing(path) as partial:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
    return {"graph": graph, "types": types}
