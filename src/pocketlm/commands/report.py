"""`report`."""

import os
from pathlib import Path
from typing import Any

from ..lab.site import build_site


def report(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Write pages and tables for the experiments in a folder, at any depth, to its `report` folder."""
    return build_site(Path(folder))
