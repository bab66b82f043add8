from pathlib import Path
from typing import Annotated

from typer import Argument

import pocketlm

from . import shared


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="An experiment, or a folder of them.")],
    as_json: shared.AsJson = False,
) -> None:
    """Write a static site and tables of the experiments in a folder."""
    shared.report(pocketlm.report(folder), as_json)
