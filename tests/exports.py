"""What the tests of both export formats share."""

import numpy as np
import torch
from conftest import prose, random_model

from pocketlm.data.tokenizer_kinds import make_tokenizer
from pocketlm.formats.folder import save_folder
from pocketlm.nn.weights import to_arrays

TOKENIZERS = ["byte", "char", "bpe", "sentencepiece"]
TEXTS = [
    "The quiet fox sees a red house. It's 2024, isn't it?",
    "café naïve Ærøskøbing e\u0301 ñ",
    "雨の山 東京タワー 한국어",
    "🙂 a family 👨‍👩‍👧 flag 🇳🇴",
    "def f(x):\n\treturn x ** 2  # square\r\n}",
    "   the   dog \n\n\n  \t\t a" + " " * 40 + "\u00a0\u3000",
]
GRAPHS = {
    "lfm2": {"mixer": "conv,attention", "mixer_settings": {"attention": {"heads": 4, "kv_heads": 2}}},
    "lfm2, untied": {"mixer": "attention,conv", "tied": False, "mixer_settings": {"conv": {"taps": 4}}},
    "qwen3": {"mixer": "attention", "mixer_settings": {"attention": {"mixer_dim": 96, "heads": 2}}},
    "llama": {
        "mixer": "attention",
        "tied": False,
        "norm_eps": 0.01,
        "mixer_settings": {"attention": {"qk_norm": False, "heads": 4, "kv_heads": 1, "rotary_base": 300}},
    },
}
IDS = np.arange(60) * 37 % 257


def saved_with(folder, kind="byte", **settings):
    tokenizer = make_tokenizer(kind, [prose(2000), *TEXTS[::2] * 5], 400)
    model = random_model(**{"width": 64, "vocab_size": len(tokenizer)} | settings)
    save_folder(folder, model.config, tokenizer, to_arrays(model.state_dict()))
    return model, tokenizer


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model(torch.as_tensor(ids).long()[None])[0][0].numpy()


def relative_error(found, expected):
    return np.abs(np.asarray(found) - expected).max() / np.abs(expected).max()
