from typing import Annotated

from typer import Option

import pocketlm

from .shared import (
    AsJson,
    Data,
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
    data: Data,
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
    """Measure bits per byte, loss, perplexity and accuracy on some text."""
    result = pocketlm.eval(
        model,
        data,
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
    report(result, as_json)
