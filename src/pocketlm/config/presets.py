"""Named groups of settings. Whatever a preset leaves out is chosen automatically."""

from typing import Any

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
}
