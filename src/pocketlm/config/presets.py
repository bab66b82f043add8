"""Named groups of settings. Whatever a preset leaves out is chosen automatically."""

from typing import Any

_TAONET_CORE = {"mixer_dim": 128, "state_size": 16}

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
}
