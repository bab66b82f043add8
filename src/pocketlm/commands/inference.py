"""`eval` and `generate`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..data.documents import Paths, read_documents
from ..errors import PocketError
from ..model import load
from ..progress import progress_bar


def eval(
    model: str | os.PathLike[str],
    data: Paths | None = None,
    *,
    tasks: str | Sequence[str] | None = None,
    include_path: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    shots: int | None = None,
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
    """Rolling bits per byte, loss, perplexity and accuracy over the documents, or the harness's `tasks`."""
    if bool(data) == bool(tasks) or (not tasks and (include_path, limit, shots) != (None, None, None)):
        raise PocketError(
            "give either text to score, or --tasks with any of --include-path, --limit and --shots"
        )
    loaded = load(model, threads=threads, device=device, stepping=stepping, context=context, search=search)
    if tasks:
        from ..interop.harness_run import run_tasks

        names = [name.strip() for name in (tasks if isinstance(tasks, str) else ",".join(tasks)).split(",")]
        return run_tasks(loaded, names, Path(include_path) if include_path else None, limit, shots, progress)
    documents = read_documents(data or (), text_field, encoding)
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
