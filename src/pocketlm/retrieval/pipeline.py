"""Search an index: BM25 and vectors, fused, then the reranker where they leave doubt, then the reader."""

import itertools
import json
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..config.retrieval import NONE
from ..errors import PocketError
from ..formats.files import damaged
from ..threads import checked_threads, usable_threads
from .embedding import Embedding
from .keywords import Keywords
from .settings import Stage, given_settings, over_stored
from .sources import searched_text
from .stages import Answer, Reader, Reranker, open_stage
from .store import FILE, Store
from .words import query_terms, terms_of

MAX_QUERY, MAX_TOP = 10_000, 10_000
_READ, _READ_MARGIN = 3, 0.15  # the passages that a reader gets: so many, and this close to the best
_ANSWER_WEIGHT = 0.02  # of a reader's score, against its passage's
_LEAST_COVERED, _LEAST_COSINE = 0.25, 0.5  # what counts as relevant when there is no reranker
_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|[。！？।]|\n\s*\n|$)", re.DOTALL)


@dataclass
class _Found:
    """What one query has produced so far."""

    query: str
    rarities: dict[frozenset[str], float] = field(default_factory=dict)
    english: bool = True
    cosine: float = 0.0  # the best
    logit: float | None = None  # the best
    hits: list[dict[str, Any]] = field(default_factory=list)
    in_english: list[bool] = field(default_factory=list)  # for each hit
    milliseconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.milliseconds[stage] = (time.perf_counter() - started) * 1000


def _scaled(scores: np.ndarray) -> np.ndarray:
    """The mean to 0 and the best to 1, which means the same for any model and any size of corpus."""
    mean = scores.mean(dtype=np.float64)
    return (scores - np.float32(mean)) / np.float32(max(scores.max() - mean, 1e-6))


def _best_first(scores: np.ndarray) -> Iterator[int]:
    """Rows with a finite score; ties in the order of the index. Only what is taken gets sorted."""
    done, count = 0, 64
    while done < len(scores):
        count = min(count, len(scores))
        rows = np.flatnonzero(scores >= max(np.partition(scores, -count)[-count], np.finfo("f4").min))
        yield from rows[np.argsort(-scores[rows], kind="stable")][done:].tolist()
        if len(rows) < count:
            return
        done, count = len(rows), 8 * len(rows)


class Index:
    """An open index. It follows changes that `index` makes meanwhile."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        embedder: Stage = None,
        reranker: Stage = None,
        reader: Stage = None,
        keywords_only: bool = False,
        set: Mapping[str, Any] | None = None,
        threads: int | None = None,
    ) -> None:
        self._given = given_settings(set, keywords_only, embedder=embedder, reranker=reranker, reader=reader)
        self._threads, self._lock = checked_threads(threads), threading.Lock()
        self._store, self._version = Store(Path(path) if Path(path).name == FILE else Path(path, FILE)), None
        self.path = self._store.path.parent
        with self._store.transaction():
            self._refresh()

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._entries)

    def _refresh(self) -> None:
        store, version = self._store, self._store.value("PRAGMA data_version")
        if version == self._version:
            return
        header = store.header()
        dense = header["centre"] is not None and self._given.get("embedder") != NONE
        given = {key: value for key, value in self._given.items() if (key, value) != ("embedder", NONE)}
        self.settings = over_stored(header["settings"], given, self.path)
        self._embedding = Embedding(self.settings, header, store.path, self._threads)
        code_bytes = self._embedding.vectors.code_bytes if header["centre"] else 0
        self._entries, embedded, codes = store.entries(code_bytes)
        if len(self._entries) != header["chunks"] or (header["chunks"] and not header["languages"]):
            raise damaged(store.path, "it has lost chunks")
        self._embedded = embedded if dense else embedded[:0]
        if len(self._embedded):
            self._embedding.vectors.load(codes, usable_threads(self._threads))
        self._keywords, self._languages = Keywords(store, self._entries), header["languages"]
        self._version = version

    def _stage(self, kind: type[Any], english: bool) -> Any:
        name, settings = kind.__name__.lower(), self.settings
        if not settings.applies(name, english):
            return None
        return open_stage(kind, str(settings.model_of(name)), self._threads, settings.precision == "int8")

    def _first_stage(self, found: _Found) -> np.ndarray:
        """A score for each chunk, or minus infinity."""
        with found.timing("keywords"):
            matches, found.rarities = self._keywords.scores(query_terms(found.query, self._languages))
            english, any_match = self._entries["english"], matches.any()
            # A few words don't show their language, but the text that they match best does.
            found.english = bool(english[matches.argmax()] if any_match else english.any())
        if not len(self._embedded) or not self.settings.applies("embedder", found.english):
            return np.where(matches > 0, matches / max(matches.max(), 1e-6), -np.inf)
        self._embedding.embedder  # noqa: B018 - loaded outside the timing
        with found.timing("vectors"):
            cosines, weight = self._embedding.cosines(found.query), self.settings.embedder_weight
            scores, found.cosine = (1 - weight) * _scaled(matches), float(cosines.max())
            scores[self._embedded] += weight * _scaled(cosines)
            candidates = matches > 0
            candidates[self._embedded] = True
            return np.where(candidates, scores, -np.inf)

    def _hit(self, row: int, score: float) -> dict[str, Any]:
        return self._store.chunk(int(self._entries["id"][row])) | {"score": float(score)}

    def _logits(self, reranker: Reranker, found: _Found, hits: list[dict[str, Any]]) -> np.ndarray:
        """The mean of a passage's and its best sentence's, which a long passage would drown."""
        pairs = []
        for hit in hits:
            sentence = self._best_sentence(found, hit["text"])
            parts = (hit["text"], sentence.text if sentence.score else hit["text"])
            pairs.append([searched_text(hit["title"], part) for part in parts])
        texts = list(dict.fromkeys(itertools.chain(*pairs)))
        by_text = dict(zip(texts, reranker.logits(found.query, texts), strict=True))
        logits = np.array([[by_text[text] for text in pair] for pair in pairs])
        found.logit = float(logits[:, 0].max())
        return logits.mean(1)

    def _rerank(self, found: _Found, scores: np.ndarray, always: bool) -> None:
        settings, rows = self.settings, list[int]()
        floor = scores.max() - settings.rerank_margin
        for row in _best_first(scores):
            if len(rows) == settings.rerank_depth or scores[row] < floor:
                break
            if settings.applies("reranker", self._entries["english"][row]):
                rows.append(row)
        if len(rows) > (not always) and (reranker := self._stage(Reranker, found.english)):
            with found.timing("reranker"):
                logits = self._logits(reranker, found, [self._hit(row, 0) for row in rows])
                # Never downwards, so that they all stay ahead of those that the reranker did not see.
                scores[rows] += settings.reranker_weight * (logits - logits.min())

    def _find(self, query: str, top: int, always_rerank: bool = False) -> _Found:
        if not isinstance(query, str) or not query.strip() or len(query) > MAX_QUERY:
            raise PocketError(f"a query is a text of 1 to {MAX_QUERY:,} characters: give one")
        if not isinstance(top, int) or not 1 <= top <= MAX_TOP:
            raise PocketError(f"top is {top!r}: give a number from 1 to {MAX_TOP:,}")
        found, seen = _Found(query), set()
        with self._lock, self._store.transaction():
            self._refresh()
            if not len(self):
                return found
            scores = self._first_stage(found)
            self._rerank(found, scores, always_rerank)
            for row in _best_first(scores):
                hit = self._hit(row, scores[row])
                if (key := (hit["source"], json.dumps(hit["id"]))) not in seen:  # a record's best chunk
                    seen.add(key)
                    found.hits.append(hit)
                    found.in_english.append(bool(self._entries["english"][row]))
                if len(found.hits) == top:
                    break
        return found

    def search(self, query: str, top: int = 5) -> dict[str, Any]:
        found = self._find(query, top)
        return {"query": query, "hits": found.hits, "milliseconds": found.milliseconds}

    def _covered(self, found: _Found, text: str) -> float:
        """The share of the query's words that the text holds, weighted by their rarity."""
        terms = {term for language in self._languages for term in terms_of(text, language)}
        held = sum(rarity for stems, rarity in found.rarities.items() if stems & terms)
        return held / (sum(found.rarities.values()) or 1)

    def _is_relevant(self, found: _Found) -> bool:
        if found.logit is not None:
            return found.logit >= self.settings.least_logit
        texts = (searched_text(hit["title"], hit["text"]) for hit in found.hits[:_READ])
        return found.cosine >= _LEAST_COSINE or any(self._covered(found, t) >= _LEAST_COVERED for t in texts)

    def _best_sentence(self, found: _Found, passage: str) -> Answer:
        sentences = [
            Answer(match[0].strip(), self._covered(found, match[0]), match.start())
            for match in _SENTENCE.finditer(passage)
        ]
        return max(
            sentences,
            key=lambda answer: (not answer.text.startswith("# "), answer.score),
            default=Answer(passage, 0, 0),
        )

    def ask(self, question: str, top: int = 3) -> dict[str, Any]:
        """`answer` is None if nothing relevant is found. Otherwise it comes from `passages[passage]`."""
        found = self._find(question, top, always_rerank=True)
        result: dict[str, Any] = {"question": question, "answer": None, "passage": None, "start": None}
        if found.hits and found.rarities and self._is_relevant(found):
            hits = [
                hit for hit in found.hits[:_READ] if hit["score"] >= found.hits[0]["score"] - _READ_MARGIN
            ]
            in_english = [english and found.english for english in found.in_english[: len(hits)]]
            readers = [self._stage(Reader, english) for english in in_english]
            with found.timing("reader"):
                answers = [
                    reader.read(question, hit["text"]) if reader else self._best_sentence(found, hit["text"])
                    for hit, reader in zip(hits, readers, strict=True)
                ]
                best = max(
                    range(len(hits)), key=lambda at: hits[at]["score"] + _ANSWER_WEIGHT * answers[at].score
                )
            result |= {"answer": answers[best].text, "passage": best, "start": answers[best].start}
        return result | {"passages": found.hits, "milliseconds": found.milliseconds}
