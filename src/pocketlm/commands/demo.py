"""`demo`."""

import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from ..formats.files import unused_path
from .inference import generate
from .train import train

PROMPT = "When a function is called,"


def demo(
    out: str | os.PathLike[str] | None = None, *, time: float = 30.0, progress: bool = False
) -> dict[str, Any]:
    """Train on the language reference that ships with Python, and write a sample."""
    out = unused_path("pocketlm-demo") if out is None else out
    # The topics quote each other at length, and a repeated paragraph would sit on both sides of the split.
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "python-reference.txt")
        text.write_text("\n\n".join(paragraphs), encoding="utf-8")
        result = train(text, out, time=time, progress=progress)
    sample = generate(out, PROMPT, max_tokens=120, temperature=0.7, seed=0, ignore_eos=True)
    return result | {"sample": PROMPT + sample["text"]}
