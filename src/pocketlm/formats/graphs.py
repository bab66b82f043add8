"""The three graphs that llama.cpp and Transformers have in common with pocketlm, and their tensors' names."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..config.mixers import AttentionSettings, ConvSettings
from ..config.model import ModelConfig
from .files import Tensors, damaged
from .stored import StoredModel


class Part(NamedTuple):
    """One of their tensors: some rows of one of ours."""

    ours: str
    transformers: str
    gguf: str
    rows: int  # 0 for a vector
    columns: int
    ternary: bool = False


def attention_of(config: ModelConfig) -> AttentionSettings:
    settings = config.settings_of("attention")
    assert isinstance(settings, AttentionSettings)
    return settings


def conv_of(config: ModelConfig) -> ConvSettings:
    settings = config.settings_of("conv")
    assert isinstance(settings, ConvSettings)
    return settings


def graph_of(config: ModelConfig) -> str:
    return "lfm2" if "conv" in config.layer_mixers else "qwen3" if attention_of(config).qk_norm else "llama"


def foreign_part(config: ModelConfig) -> str | None:
    """What keeps a model out of those graphs, if anything."""
    mixers = set(config.layer_mixers)
    if others := mixers - {"attention", "conv"}:
        return f"the {min(others)} mixer"
    if "attention" not in mixers:
        return "a model with no attention layer"  # both would load it, and then crash
    fixed = {"head": "next_token", "norm": "rms", "feed_forward": "swiglu", "bias": False}
    fixed |= {"added_positions": "none", "injection": "none", "embedding_scale": 1}
    checks = [(key, getattr(config, key), wanted) for key, wanted in fixed.items()]
    attention = attention_of(config)
    checks += [("attention.bias", attention.bias, False), ("rotary", attention.rotary, True)]
    checks += [("qk_norm_eps", attention.qk_norm_eps, config.norm_eps)] if attention.qk_norm else []
    if "conv" in mixers:
        conv = conv_of(config)
        checks += [("conv.bias", conv.bias, False), ("conv.mixer_dim", conv.mixer_dim, config.width)]
        checks += [
            ("qk_norm", attention.qk_norm, True),
            ("attention.mixer_dim", attention.mixer_dim, config.width),
        ]
    found = (f"{key}={value}".lower() for key, value, wanted in checks if value != wanted)
    return next(found, None)


def _layer(config: ModelConfig, mixer: str) -> Iterator[Part]:
    lfm2, width, hidden = graph_of(config) == "lfm2", config.width, config.hidden_width
    yield Part("mixer_norm.weight", "operator_norm" if lfm2 else "input_layernorm", "attn_norm", 0, width)
    if mixer == "conv":
        yield Part("mixer.bcx.weight", "conv.in_proj", "shortconv.in_proj", 3 * width, width, True)
        yield Part("mixer.taps", "conv.conv", "shortconv.conv", conv_of(config).taps, width)
        yield Part("mixer.out.weight", "conv.out_proj", "shortconv.out_proj", width, width, True)
    else:
        heads, kv_heads, size = attention_of(config).shape
        for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True):
            yield Part(
                "mixer.qkv.weight", f"self_attn.{name}_proj", f"attn_{name}", count * size, width, True
            )
        for name in "qk" if attention_of(config).qk_norm else "":
            theirs = f"self_attn.{name}_{'layernorm' if lfm2 else 'norm'}"
            yield Part("mixer.gains", theirs, f"attn_{name}_norm", 0, size)
        theirs = f"self_attn.{'out' if lfm2 else 'o'}_proj"
        yield Part("mixer.out.weight", theirs, "attn_output", width, heads * size, True)
    yield Part(
        "feed_forward_norm.weight", "ffn_norm" if lfm2 else "post_attention_layernorm", "ffn_norm", 0, width
    )
    for name, number in (("gate", 1), ("up", 3), ("down", 2)):
        ours, shape = ("down", (width, hidden)) if name == "down" else ("up", (hidden, width))
        theirs = f"feed_forward.w{number}" if lfm2 else f"mlp.{name}_proj"
        yield Part(f"feed_forward.{ours}.weight", theirs, f"ffn_{name}", *shape, True)


def parts_of(config: ModelConfig) -> dict[str, list[Part]]:
    """For each of our tensors, its parts in order."""
    final = ("embedding_norm", "token_embd_norm") if graph_of(config) == "lfm2" else ("norm", "output_norm")
    parts = [
        Part("embedding.weight", "model.embed_tokens", "token_embd", config.vocab_size, config.width),
        Part("norm.weight", f"model.{final[0]}", final[1], 0, config.width),
        *([] if config.tied else [Part("head.weight", "lm_head", "output", config.vocab_size, config.width)]),
    ]
    for at, mixer in enumerate(config.layer_mixers):
        for part in _layer(config, mixer):
            names = (
                f"blocks.{at}.{part.ours}",
                f"model.layers.{at}.{part.transformers}",
                f"blk.{at}.{part.gguf}",
            )
            parts.append(Part(*names, *part[3:]))
    grouped: dict[str, list[Part]] = {}
    for part in parts:
        named = part._replace(transformers=f"{part.transformers}.weight", gguf=f"{part.gguf}.weight")
        grouped.setdefault(part.ours, []).append(named._replace(ternary=part.ternary and config.ternary))
    return grouped


def _transformers_shape(part: Part) -> tuple[int, ...]:
    if part.ours.endswith(".taps"):
        return part.columns, 1, part.rows
    return (part.rows, part.columns) if part.rows else (part.columns,)


def split_tensors(stored: StoredModel) -> Iterator[tuple[Part, np.ndarray]]:
    """In Transformers' shapes. Ternary weights come rounded, once."""
    for name, parts in parts_of(stored.config).items():
        rows = tuple(part.rows or 1 for part in parts)
        if name not in stored.tensors or stored.tensors[name].size != sum(rows) * parts[0].columns:
            raise damaged(stored.path, f"it has no tensor {name} of the right size")
        whole = stored.as_float(name).reshape(sum(rows), -1)
        if parts[0].ternary and not stored.packed:
            from ..kernels.cpu.quantise import ternarise  # it loads the compiler

            trits, scales = ternarise(whole, (stored.config.width,) * 3 if ".bcx." in name else rows)
            whole = trits * scales[:, None]
        for part, values in zip(parts, np.split(whole, np.cumsum(rows)[:-1]), strict=True):
            values = values.T if name.endswith(".taps") else values
            yield part, np.ascontiguousarray(values, np.float32).reshape(_transformers_shape(part))


def joined_tensors(config: ModelConfig, theirs: Tensors) -> Tensors:
    """The inverse of `split_tensors`. It empties `theirs`, and raises ValueError if they do not fit."""
    ours = {}
    for name, parts in parts_of(config).items():
        for part in parts:
            if theirs.get(part.transformers, np.empty(0)).shape != _transformers_shape(part):
                raise ValueError(f"it has no tensor {part.transformers} of shape {_transformers_shape(part)}")
        values = [theirs.pop(part.transformers) for part in parts]
        if name.endswith(".taps"):
            ours[name] = np.ascontiguousarray(values[0][:, 0].T)
        else:
            ours[name] = np.vstack(values) if len(values) > 1 else values[0]
    if unknown := [name for name in theirs if not name.endswith(("inv_freq", "lm_head.weight"))]:
        raise ValueError(f"its graph has no place for {unknown[0]}")
    return ours
