"""Measure a pipeline on a collection, always against the whole of it."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..config.retrieval import SearchSettings
from .collections import Collection, Question
from .indexing import Indexer
from .metrics import DEPTH, answer_scores, means, ranking_scores
from .pipeline import MAX_QUERY, Index
from .store import FILE, Store


def _silent(_share: float) -> None:
    pass


@contextmanager
def indexed(
    collection: Collection,
    settings: Mapping[str, Any],
    threads: int | None = None,
    advance: Callable[[float], None] = _silent,
) -> Iterator[Index]:
    """A temporary index of the passages."""
    with tempfile.TemporaryDirectory() as folder:
        with closing(Store(Path(folder, FILE), create=True)) as store:
            with store.transaction(writing=True):
                store.reset()
            indexer = Indexer(store, Indexer.new_header(SearchSettings.parse(settings)), threads)
            indexer.replace(Path("collection"), b"", list(collection.passages.values()), advance)
            indexer.commit(last=True)
        with Index(folder, threads=threads) as index:
            yield index


def ranking(index: Index, question: Question, depth: int = DEPTH) -> list[str]:
    return [hit["id"] for hit in index.search(question.text[:MAX_QUERY], depth)["hits"]]


def measure(
    index: Index,
    questions: Sequence[Question],
    answers: bool = False,
    advance: Callable[[float], None] = _silent,
) -> dict[str, Any]:
    """An unanswered question scores zero."""
    rankings, replies, milliseconds = [], [], []
    index.ask(questions[0].text[:MAX_QUERY]) if answers else ranking(index, questions[0])  # loads the models
    for done, question in enumerate(questions, 1):
        started = time.perf_counter()
        rankings.append(ranking_scores(ranking(index, question), question.relevant))
        milliseconds.append((time.perf_counter() - started) * 1000)
        if answers and question.answers:
            started, answer = time.perf_counter(), index.ask(question.text[:MAX_QUERY])["answer"]
            cost = {
                "answered": answer is not None,
                "ask_milliseconds": (time.perf_counter() - started) * 1000,
            }
            replies.append(answer_scores(answer or "", question.answers) | cost)
        advance(done / len(questions))
    latency = {
        "milliseconds": float(np.mean(milliseconds)),
        "p95_milliseconds": float(np.percentile(milliseconds, 95)),
    }
    return {"questions": len(questions), "chunks": len(index)} | means(rankings) | latency | means(replies)
