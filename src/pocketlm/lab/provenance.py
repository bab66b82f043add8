"""Where a run came from: the code, the machine and the command."""

import hashlib
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..config.mixers import loaded_plugins


def _git_state() -> dict[str, Any]:
    """Of the repository that the command ran in, if any."""
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        described = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return {"commit": None, "dirty": None}
    return {"commit": described.removesuffix("-dirty"), "dirty": described.endswith("-dirty")}


def _digest(paths: list[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()[:12]


def plugin_hashes() -> dict[str, str]:
    return {path.name: _digest([path]) for path in loaded_plugins}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor() or platform.machine())}, {os.cpu_count()} cores"


def provenance() -> dict[str, Any]:
    return _git_state() | {
        "code": _digest(sorted(Path(__file__).parents[1].rglob("*.py"))),
        "plugins": plugin_hashes(),
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("pocketlm", "torch", "numba")},
        "machine": f"{processor()}, {platform.system()}",
        "command": sys.orig_argv[1:],
    }
