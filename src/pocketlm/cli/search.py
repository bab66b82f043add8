import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pocketlm

from .shared import (
    AsJson,
    Assignments,
    Encoding,
    Threads,
    announcing_interrupt,
    print_json,
    printable,
    report,
)

IndexPath = Annotated[Path, Argument(metavar="INDEX", help="A folder from `index`.")]
Embedder = Annotated[str | None, Option(help="A Hugging Face name, a model's path, or none.")]
Reranker = Annotated[str | None, Option(help="A Hugging Face name, a model's path, or none.")]
Reader = Annotated[str | None, Option(help="A Hugging Face name, a model's path, or none.")]
KeywordsOnly = Annotated[bool, Option("--keywords-only", help="BM25 alone: no model, and no download.")]
Top = Annotated[int, Option(help="How many passages.")]
Questions = Annotated[
    list[Path], Argument(metavar="DATA...", help="A SQuAD file, a BEIR folder, or JSONL of pairs.")
]


def _options(assignments: list[str] | None, keywords_only: bool, threads: int | None) -> dict[str, Any]:
    from ..config.overrides import parse_assignments

    return {"set": parse_assignments(assignments or ()), "keywords_only": keywords_only, "threads": threads}


def _print_hits(hits: list[dict[str, Any]]) -> None:
    for rank, hit in enumerate(hits, 1):
        place = [hit["source"], *(f"{key} {hit[key]}" for key in ("page", "line", "record") if key in hit)]
        place += [] if str(hit["id"]).startswith(hit["source"]) else [f"id {hit['id']}"]
        print(f"{rank}. {printable(', '.join(place))}  ({hit['score']:.2f})")
        print(textwrap.fill(printable(hit["text"]), 100, initial_indent="   ", subsequent_indent="   "), "\n")


def index(
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Text, Markdown, HTML, PDF or JSONL files, or folders.")
    ],
    out: Annotated[Path, Option(help="The index's folder.")],
    embedder: Embedder = None,
    reranker: Reranker = None,
    reader: Reader = None,
    keywords_only: KeywordsOnly = False,
    assignments: Assignments = None,
    text_field: Annotated[str | None, Option(help="The field of a JSONL record that holds the text.")] = None,
    encoding: Encoding = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Build the index anew.")] = False,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Index documents for search, or bring an index up to date."""
    options = _options(assignments, keywords_only, threads)
    options |= {"text_field": text_field, "encoding": encoding}
    options |= {"embedder": embedder, "reranker": reranker, "reader": reader}
    with announcing_interrupt("What was done is kept; run the same command to go on."):
        result = pocketlm.index(paths, out, **options, overwrite=overwrite, progress=True)
    brief = {"languages": ", ".join(result["languages"]), "skipped": len(result["skipped"])}
    report(result if as_json else result | brief, as_json)


def search(
    index: IndexPath,
    query: Annotated[str | None, Argument(help="Words, or a question.")] = None,
    queries: Annotated[Path | None, Option(help="JSONL with a text a line; prints JSON for each.")] = None,
    top: Top = 5,
    embedder: Annotated[str | None, Option(help="none leaves out the vectors.")] = None,
    reranker: Reranker = None,
    keywords_only: KeywordsOnly = False,
    assignments: Assignments = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Find the passages that match a query best."""
    options = _options(assignments, keywords_only, threads)
    options |= {"embedder": embedder, "reranker": reranker}
    if queries is not None and query is None:
        from ..commands.search import search_each

        for result in search_each(index, queries, top, **options):
            print_json(result)
        return
    result = pocketlm.search(index, query, queries=queries, top=top, **options)
    if as_json:
        print_json(result)
    elif result["hits"]:
        _print_hits(result["hits"])
    else:
        print("Nothing matches.")


def ask(
    index: IndexPath,
    question: Annotated[str, Argument(help="A question.")],
    top: Top = 3,
    reranker: Reranker = None,
    reader: Reader = None,
    keywords_only: KeywordsOnly = False,
    assignments: Assignments = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Answer a question from the indexed documents."""
    options = _options(assignments, keywords_only, threads)
    result = pocketlm.ask(index, question, top=top, reranker=reranker, reader=reader, **options)
    if as_json:
        print_json(result)
        return
    if result["answer"] is None:
        print("Nothing relevant was found. `pocketlm search` shows what comes nearest.\n")
    else:
        print(f"{printable(result['answer'])}\n\nFrom passage {result['passage'] + 1} of these:\n")
        _print_hits(result["passages"])
    print(", ".join(f"{stage} {spent:.0f} ms" for stage, spent in result["milliseconds"].items()))


def eval_search(
    data: Questions,
    questions: Annotated[int | None, Option(help="Draw this many at random.")] = None,
    answers: Annotated[bool, Option("--answers", help="Score `ask` too.")] = False,
    split: Annotated[str, Option(help="The judgements of a BEIR folder.")] = "test",
    embedder: Embedder = None,
    reranker: Reranker = None,
    reader: Reader = None,
    keywords_only: KeywordsOnly = False,
    assignments: Assignments = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure search and answers on questions whose passages are known."""
    options = _options(assignments, keywords_only, threads)
    options |= {"questions": questions, "split": split}
    options |= {"embedder": embedder, "reranker": reranker, "reader": reader}
    report(pocketlm.eval_search(data, answers=answers, **options, progress=True), as_json)
