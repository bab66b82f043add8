from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Option

import pocketlm

from .shared import AsJson, ModelPath, Plugins, report


def export(
    model: ModelPath,
    out: Annotated[Path, Option(help="The file to write; for hf, the folder.")],
    format: Annotated[
        str | None,
        Option(
            help="packed (ternary), gguf (llama.cpp) or hf (Transformers); packed unless --out is a .gguf."
        ),
    ] = None,
    dtype: Annotated[str | None, Option(help="For gguf: f32, f16 or q8_0, for what is not ternary.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what is at --out.")] = False,
    _plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Write a model as one small file, or for llama.cpp or Transformers."""
    result = pocketlm.export(model, out, format=format, dtype=dtype, overwrite=overwrite)
    if "types" in result and not as_json:
        counts = Counter(result["types"].values())
        result["types"] = ", ".join(f"{count} tensors {kind}" for kind, count in counts.items())
    report(result, as_json)
