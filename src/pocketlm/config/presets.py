"""Named groups of settings. Whatever a preset leaves out is chosen automatically."""

from typing import Any

_TAONET_CORE = {"mixer_dim": 128, "state_size": 16}


def _h4(width: int, layers: int, value_size: int, hidden: int) -> dict[str, Any]:
    block = {"mixer": "h4", "norm": "layer", "feed_forward": "gelu", "feed_forward_width": hidden}
    ends = {"added_positions": "golden", "embedding_scale": width**0.5, "batch_size": 8}
    return block | ends | {"width": width, "layers": layers, "heads": 8, "mixer_dim": 8 * value_size}


PRESETS: dict[str, dict[str, Any]] = {
    "llama-24m": {
        "mixer": "attention",
        "width": 512,
        "layers": 8,
        "heads": 8,
        "qk_norm": False,
        "feed_forward_width": 1280,
        "vocab_size": 6016,
        "context": 512,
        "ternary": True,
    },
    "taonet": {
        "mixer": "attention",
        "width": 256,
        "layers": 4,
        "vocab_size": 8192,
        "context": 512,
        "gamma": _TAONET_CORE | {"shift": "channel"},
        "dplr": _TAONET_CORE | {"shift": "channel"},
        "selective": _TAONET_CORE,
    },
    "agpt": {
        **{"mixer": "attention", "width": 64, "layers": 2, "heads": 4, "qk_norm": False, "context": 16},
        **{"norm": "layer", "feed_forward": "relu", "bias": True, "tied": False, "tokenizer": "char"},
        **{
            "optimizer": "adamw",
            "learning_rate": 0.006,
            "beta2": 0.999,
            "cooldown": 1.0,
            "cooldown_shape": "cosine",
        },
        **{
            "weight_decay": 0.0,
            "embedding_decay": 0.0,
            "dropout": 0.0,
            "token_dropout": 0.0,
            "batch_size": 128,
        },
        **{"schedule": "fresh", "split": "tail", "valid_fraction": 0.05},
    },
    "h4-float": _h4(128, 6, 16, 512) | {"tokenizer": "char", "context": 128},
    "h4-ternary": _h4(256, 4, 16, 512) | {"tokenizer": "char", "context": 128, "ternary": True},
    "h4-24m": _h4(512, 8, 64, 2048) | {"vocab_size": 6016, "context": 256, "ternary": True},
}
