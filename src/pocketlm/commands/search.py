"""`index`, `search`, `ask` and `eval_search`."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ..config.retrieval import SearchSettings
from ..data.documents import Paths, as_paths, files_under
from ..errors import PocketError
from ..formats.locks import held
from ..progress import progress_bar
from ..retrieval.collections import read_collection
from ..retrieval.evaluation import indexed, measure
from ..retrieval.indexing import Indexer
from ..retrieval.pipeline import Index
from ..retrieval.settings import Stage, given_settings, over_stored
from ..retrieval.sources import read_records
from ..retrieval.store import FILE, Store
from ..text import check_encoding
from ..threads import checked_threads


def _listed(paths: list[Path], indexer: Indexer) -> dict[Path, bool]:
    """Each file, and whether it was named rather than found in a folder."""

    def unreadable(error: OSError) -> None:
        indexer.skip(Path(error.filename), f"cannot read {error.filename}: {error.strerror}")

    roots = [path.resolve() for path in paths]
    found = (file for root in roots for file in (files_under(root, unreadable) if root.is_dir() else [root]))
    return dict.fromkeys(found, False) | {root: True for root in roots if not root.is_dir()}


def index(
    paths: Paths,
    out: str | os.PathLike[str],
    *,
    embedder: Stage = None,
    reranker: Stage = None,
    reader: Stage = None,
    keywords_only: bool = False,
    set: Mapping[str, Any] | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Make an index, or bring one up to date. It keeps its settings for later runs and for searches."""
    started, sources, folder = time.perf_counter(), as_paths(paths), Path(out)
    stages = {"embedder": embedder, "reranker": reranker, "reader": reader}
    given = given_settings(set, keywords_only, **stages)
    check_encoding(encoding)
    reading = {key: value for key, value in (("text_field", text_field), ("encoding", encoding)) if value}
    for path in sources or [Path("no path")]:
        if not path.exists():
            raise PocketError(f"there is nothing at {path}: name files or folders")
    if folder.exists() and not folder.is_dir():
        raise PocketError(f"{folder} is a file: give a folder for --out")
    # A new index takes the place of an old one only when it is whole, and resumes meanwhile.
    target = folder / (f"{FILE}.new" if overwrite and (folder / FILE).exists() else FILE)
    with held(folder / ".lock"):
        with closing(Store(target, create=True)) as store:
            with store.transaction(writing=True):
                fresh = Indexer.new_header(SearchSettings.parse(given))
                header = fresh if store.is_empty() else store.header()
                if not header["chunks"] or (overwrite and header["settings"] != fresh["settings"]):
                    store.reset()
                    store.write_header(header := fresh)
            header["settings"] = over_stored(header["settings"], given, folder).model_dump()
            indexer = Indexer(store, header, checked_threads(threads))
            with progress_bar("Indexing", progress) as update:
                indexer.update(_listed(sources, indexer), reading, lambda share: update(share, ""))
        if not header["chunks"] and not indexer.counts["deleted"]:
            target.unlink()
            raise PocketError(f"found no text in {sources[0]}: give text, Markdown, HTML, PDF or JSONL files")
        if target.name != FILE:
            (folder / f"{FILE}-journal").unlink(missing_ok=True)  # it would roll the new file back
            target.replace(folder / FILE)
    totals = {"out": str(folder), "chunks": header["chunks"], "languages": header["languages"]}
    return totals | indexer.counts | {"skipped": indexer.skipped, "seconds": time.perf_counter() - started}


def search_each(
    index: str | os.PathLike[str], queries: str | os.PathLike[str], top: int = 5, **options: Any
) -> Iterator[dict[str, Any]]:
    rows = read_records(Path(queries))
    if blank := [row for row in rows if not row.text.strip()]:
        raise PocketError(f"{queries}, line {min(blank[0].place.values())}: the text is empty; give a query")
    with Index(index, **options) as opened:
        for row in rows:
            yield {"id": row.id} | opened.search(row.text, top)


def search(
    index: str | os.PathLike[str],
    query: str | None = None,
    *,
    queries: str | os.PathLike[str] | None = None,
    top: int = 5,
    **options: Any,
) -> Any:
    """The hits for a query, or a list for the rows of a JSONL file. It takes the options of `Index`."""
    if (query is None) == (queries is None):
        raise PocketError("give either a query or --queries")
    if queries is not None:
        return list(search_each(index, queries, top, **options))
    with Index(index, **options) as opened:
        return opened.search(query, top)  # type: ignore[arg-type]


def ask(index: str | os.PathLike[str], question: str, *, top: int = 3, **options: Any) -> dict[str, Any]:
    """An answer, with its passages and timings. It takes the options of `Index`."""
    with Index(index, **options) as opened:
        return opened.ask(question, top)


def eval_search(
    data: Paths,
    *,
    questions: int | None = None,
    answers: bool = False,
    split: str = "test",
    embedder: Stage = None,
    reranker: Stage = None,
    reader: Stage = None,
    keywords_only: bool = False,
    set: Mapping[str, Any] | None = None,
    threads: int | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Index a collection's passages, and rank them all for each question, or for a random draw of so many."""
    given = given_settings(set, keywords_only, embedder=embedder, reranker=reranker, reader=reader)
    if questions is not None and questions < 1:
        raise PocketError(f"questions is {questions}: give 1 or more")
    collection = read_collection(data, split)
    asked = collection.some_questions(questions)
    if answers and not any(question.answers for question in asked):
        raise PocketError("these questions come with no answers: leave out --answers")
    with ExitStack() as stack:
        with progress_bar("Indexing", progress) as update:
            opening = indexed(collection, given, checked_threads(threads), lambda share: update(share, ""))
            opened = stack.enter_context(opening)
        with progress_bar("Searching", progress) as update:
            scores = measure(opened, asked, answers, lambda share: update(share, ""))
    return {"passages": len(collection.passages)} | scores
