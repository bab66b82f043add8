"""llama.cpp as a peer, driven through the C API."""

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
