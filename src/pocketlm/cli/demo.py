import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import pocketlm

from .shared import AsJson, print_json


def demo(
    out: Annotated[
        Path | None, Option(help="The folder for the model; a new pocketlm-demo by default.")
    ] = None,
    time: Annotated[float, Option(help="Seconds of training.")] = 30.0,
    as_json: AsJson = False,
) -> None:
    """Train a small model on text that ships with Python. Needs no download."""
    print(f"Training for {time:g} s on the Python language reference.", file=sys.stderr)
    result = pocketlm.demo(out, time=time, progress=True)
    if as_json:
        print_json(result)
        return
    model = shlex.quote(result["out"])
    print(
        f"\n{result['steps']:,} steps reached {result['bits_per_byte']:.2f} bits per byte on held-out text. "
        "A sample:\n\n"
        f"{result['sample']}\n\n"
        "Try next:\n"
        f'  pocketlm generate {model} --prompt "A class is"\n'
        f"  pocketlm inspect {model}\n"
        "  pocketlm train YOUR_TEXT --out my-model --time 60"
    )
