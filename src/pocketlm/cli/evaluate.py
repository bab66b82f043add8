from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pocketlm

from .shared import (
    AsJson,
    Encoding,
    ModelPath,
    Plugins,
    RunContext,
    RunDevice,
    Search,
    Stepping,
    TextField,
    Threads,
    report,
)


def eval(
    model: ModelPath,
    data: Annotated[
        list[Path] | None, Argument(metavar="[DATA]...", help="Text files, JSONL files or folders.")
    ] = None,
    tasks: Annotated[
        list[str] | None, Option(help="Tasks of lm-evaluation-harness, such as hellaswag.")
    ] = None,
    include_path: Annotated[Path | None, Option(help="A folder of your own task definitions.")] = None,
    limit: Annotated[int | None, Option(help="Only so many questions of each task.")] = None,
    shots: Annotated[int | None, Option(help="Solved examples before each question.")] = None,
    threads: Threads = None,
    device: RunDevice = "auto",
    context: RunContext = None,
    stepping: Stepping = None,
    search: Search = None,
    fixed_window: Annotated[
        bool, Option("--fixed-window", help="Give every token a whole context; slow.")
    ] = False,
    text_field: TextField = "text",
    encoding: Encoding = None,
    _plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Measure bits per byte, loss, perplexity and accuracy on some text, or run benchmark tasks."""
    result = pocketlm.eval(
        model,
        data,
        tasks=tasks,
        include_path=include_path,
        limit=limit,
        shots=shots,
        threads=threads,
        device=device,
        context=context,
        stepping=stepping,
        search=search,
        fixed_window=fixed_window,
        text_field=text_field,
        encoding=encoding,
        progress=True,
    )
    if tasks and not as_json:
        result = {
            f"{name}  {key}": value for name, row in result["tasks"].items() for key, value in row.items()
        }
    report(result, as_json)
