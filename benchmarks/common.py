"""What the benchmark scripts share."""

import argparse
import json
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pocketlm.lab.provenance import processor


def pocketlm_command(*arguments):
    return [sys.executable, "-m", "pocketlm", *map(str, arguments)]


def run_pocketlm(*arguments):
    """A command's JSON result, with the seconds that its whole process took."""
    started = time.perf_counter()
    process = subprocess.run(pocketlm_command(*arguments, "--json"), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return json.loads(process.stdout) | {"wall_seconds": time.perf_counter() - started}


def print_machine():
    print(f"{processor()}, Python {platform.python_version()}\n")


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def spread(values, form=",.0f"):
    """The median, and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def interleaved(measures, repeats):
    """Each measure's results. They take turns, so that drift in the machine falls on all alike."""
    results = {name: [] for name in measures}
    for _ in range(repeats):
        for name, measure in measures.items():
            time.sleep(0.1)  # OpenMP threads spin for a while after their work, and would slow the next
            results[name].append(measure())
    return results


def run_parts(description, *parts):
    """The command line of a script whose parts are functions of some texts and a working folder."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--only", choices=named, action="append")
    parser.add_argument("--keep", type=Path, help="a folder for what it makes")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        for name in arguments.only or named:
            named[name](arguments.texts, folder)
