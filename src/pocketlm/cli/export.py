from pathlib import Path
from typing import Annotated

from typer import Option

import pocketlm

from .shared import AsJson, ModelPath, Plugins, report


def export(
    model: ModelPath,
    out: Annotated[Path, Option(help="The file to write.")],
    format: Annotated[str, Option(help="packed: a ternary model in one small file.")] = "packed",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file.")] = False,
    _plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Write a ternary model as one small file."""
    report(pocketlm.export(model, out, format=format, overwrite=overwrite), as_json)
