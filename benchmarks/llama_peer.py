"""llama.cpp as a peer: a TQ2_0 file with a packed model's weights, driven through the C API."""

import ctypes
import time

import gguf
import llama_cpp
import numpy as np

# Flash attention, and the types of the key and value caches. Quantised values need flash attention.
SETTINGS = [
    (False, "F16", "F16"),
    (True, "F16", "F16"),
    (False, "Q8_0", "F16"),
    (True, "Q8_0", "Q8_0"),
    (False, "F32", "F32"),
    (False, "BF16", "BF16"),
]


def write_gguf(stored, path):
    config, (heads, _, size) = stored.config, stored.config.settings_of("attention").shape
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.hidden_width)
    writer.add_head_count(heads)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    def add(name, values, kind="TQ2_0"):
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(f"{name}.weight", gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)

    def adjacent_pairs(rows):
        return rows.reshape(heads, 2, size // 2, -1).swapaxes(1, 2).reshape(rows.shape)

    add("token_embd", stored.as_float("embedding.weight"), "Q8_0")
    add("output_norm", stored.as_float("norm.weight"), "F32")
    for layer in range(config.layers):
        ours = {
            name: stored.as_float(f"blocks.{layer}.{name}.weight")
            for name in (
                "mixer_norm",
                "mixer.qkv",
                "mixer.out",
                "feed_forward_norm",
                "feed_forward.up",
                "feed_forward.down",
            )
        }
        (q, k, v), (gate, up) = np.split(ours["mixer.qkv"], 3), np.split(ours["feed_forward.up"], 2)
        add(f"blk.{layer}.attn_norm", ours["mixer_norm"], "F32")
        add(f"blk.{layer}.ffn_norm", ours["feed_forward_norm"], "F32")
        matrices = {
            "attn_q": adjacent_pairs(q),
            "attn_k": adjacent_pairs(k),
            "attn_v": v,
            "attn_output": ours["mixer.out"],
        }
        for name, values in (
            matrices | {"ffn_gate": gate, "ffn_up": up, "ffn_down": ours["feed_forward.down"]}
        ).items():
            add(f"blk.{layer}.{name}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


_silence = llama_cpp.llama_log_callback(lambda *_: None)


def load_model(path):
    llama_cpp.llama_log_set(_silence, None)
    llama_cpp.llama_backend_init()
    return llama_cpp.llama_model_load_from_file(str(path).encode(), llama_cpp.llama_model_default_params())


class Llama:
    def __init__(self, model, classes, context, threads, flash, keys, values):
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = context
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        options.type_k, options.type_v = (int(gguf.GGMLQuantizationType[kind]) for kind in (keys, values))
        self._context, self._classes = llama_cpp.llama_init_from_model(model, options), classes

    def _next_token(self, tokens):
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError("llama_decode failed")
        return int(
            np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), [self._classes]).argmax()
        )

    def generate(self, prompt, count):
        """Greedy tokens and both rates, under the names that pocketlm gives them."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        started = time.perf_counter()
        made = [self._next_token(prompt)]
        prefilled = time.perf_counter()
        while len(made) < count:
            made.append(self._next_token(made[-1:]))
        return {
            "token_ids": made,
            "prefill_tokens_per_second": len(prompt) / (prefilled - started),
            "decode_tokens_per_second": (count - 1) / (time.perf_counter() - prefilled),
        }

    def close(self):
        llama_cpp.llama_free(self._context)
