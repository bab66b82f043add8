"""Options and output that several commands have in common."""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _load_plugins(paths: list[Path] | None) -> None:
    for path in paths or ():
        from ..config.mixers import load_plugin

        load_plugin(path)


ModelPath = Annotated[
    Path, Argument(metavar="MODEL", help="A model folder, a packed file or a Hugging Face name.")
]
Data = Annotated[
    list[Path], Argument(metavar="DATA...", help="Text files, JSONL files or folders; gzip too.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Threads = Annotated[int | None, Option(help="CPU threads.")]
RunDevice = Annotated[str, Option(help="auto or cpu for the compiled runtime; cuda or mps for PyTorch.")]
TextField = Annotated[str, Option(help="The field of a JSONL record that holds the text.")]
Encoding = Annotated[str | None, Option(help="For files that are not Unicode, such as cp1252.")]
Steps = Annotated[int | None, Option(help="Steps of training, for a repeatable run.")]
Preset = Annotated[str | None, Option(help="A named group of settings, such as llama-24m.")]
Mixer = Annotated[str | None, Option(help="A pattern over the layers, such as conv,attention.")]
Ternary = Annotated[bool | None, Option("--ternary/--float", help="Weights of -1, 0 and 1.")]
ConfigFile = Annotated[Path | None, Option(help="A TOML file of settings.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting.")]
Variations = Annotated[list[str] | None, Option(metavar="KEY=A,B", help="A setting and its values to try.")]
Valid = Annotated[list[Path] | None, Option(help="Validation text; otherwise some is held out.")]
Tokenizer = Annotated[str | None, Option(help="byte, char, bpe, sentencepiece or a file.")]
Context = Annotated[int | None, Option(help="Tokens that the model sees at once.")]
RunSeconds = Annotated[float | None, Option(help="Seconds of training a run; 10 if no budget is given.")]
Tokens = Annotated[int | None, Option(help="Tokens of training a run.")]
Seed = Annotated[int | None, Option(help="Seeds the weights and the order of the data.")]
TrainDevice = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
Stepping = Annotated[str | None, Option(help="For enhanced gamma: exact, balanced or lite.")]
RunContext = Annotated[int | None, Option(help="Tokens to read at once, if not as many as in training.")]
Search = Annotated[str | None, Option(help="For h4: auto, tree or dense.")]
Plugins = Annotated[
    list[Path] | None,
    Option("--plugin", callback=_load_plugins, help="A Python file that registers a mixer."),
]


def printable(text: object) -> str:
    """A document must not be able to send the terminal commands."""
    return re.sub(r"[\x00-\x20\x7f-\x9f]+", " ", str(text))


def print_json(result: Mapping[str, Any]) -> None:
    # JSON has no infinity, which a perplexity can reach.
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in result.items()}
    print(json.dumps(finite))


def print_fields(fields: Mapping[str, Any]) -> None:
    width = max(map(len, fields))
    for key, value in fields.items():
        if type(value) in (int, float):
            value = f"{value:,.0f}" if isinstance(value, int) or 1000 <= value < 1e12 else f"{value:.4g}"
        print(f"{key.replace('_', ' '):{width}}  {value}")


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """The first and last columns are words, and the others figures."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *figures, last in lines:
        cells = (cell.rjust(size) for cell, size in zip(figures, widths[1:], strict=False))
        print(first.ljust(widths[0]), *cells, last, sep="  ")


@contextmanager
def announcing_interrupt(advice: str = "") -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as stop:
        print("Interrupted.", *(stop.args or [advice]), file=sys.stderr)
        raise


def report(result: Mapping[str, Any], as_json: bool) -> None:
    (print_json if as_json else print_fields)(result)
