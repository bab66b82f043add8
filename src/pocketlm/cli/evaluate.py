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
        text_field=text_field,
        encoding=encoding,
        progress=True,
    )
    report(result, as_json)
