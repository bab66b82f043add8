"""`eval` and `generate`."""

import os
from typing import Any

from ..data.documents import Paths, read_documents
from ..model import load
from ..progress import progress_bar


def eval(
    model: str | os.PathLike[str],
    data: Paths,
    *,
    threads: int | None = None,
    device: str = "auto",
    stepping: str | None = None,
    context: int | None = None,
    search: str | None = None,
    fixed_window: bool = False,
    text_field: str = "text",
    encoding: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Rolling bits per byte, loss, perplexity and accuracy over all the documents."""
    loaded = load(model, threads=threads, device=device, stepping=stepping, context=context, search=search)
    documents = read_documents(data, text_field, encoding)
    with progress_bar("Scoring", progress) as update:
        likelihood = loaded.likelihood(documents, lambda share: update(share, ""), fixed_window)
    return likelihood.summary() | {"backend": loaded.engine.name}


def generate(
    model: str | os.PathLike[str],
    prompt: str = "",
    *,
    threads: int | None = None,
    device: str = "auto",
    stepping: str | None = None,
    context: int | None = None,
    search: str | None = None,
    **sampling: Any,
) -> dict[str, Any]:
    """A continuation, with its token ids and rates. It takes the keywords of `Model.stream`."""
    return (
        load(model, threads=threads, device=device, stepping=stepping, context=context, search=search)
        .stream(prompt, **sampling)
        .summary()
    )
