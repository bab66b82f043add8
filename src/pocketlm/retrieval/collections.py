"""Questions with known answers: SQuAD files, BEIR folders, and JSONL pairs."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ..data.documents import Paths, as_paths, key_of, records_of
from ..errors import PocketError
from ..text import read_text
from .sources import Section, read_records


class Question(NamedTuple):
    text: str
    relevant: dict[str, int]  # passages' ids, and their grades
    answers: list[str]


@dataclass
class Collection:
    passages: dict[str, Section] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
    _ids: dict[str, str] = field(default_factory=dict)

    def add_passage(self, text: str) -> str:
        name = self._ids.setdefault(text.strip(), f"passage {len(self._ids)}")
        self.passages.setdefault(name, Section(text, {}, name))
        return name

    def some_questions(self, count: int | None, seed: int = 0) -> list[Question]:
        """Drawn at random; a smaller draw is the start of a larger one."""
        return [
            self.questions[at] for at in np.random.default_rng(seed).permutation(len(self.questions))[:count]
        ]

    def split(self, share: float) -> tuple[Self, Self]:
        """Two collections with no passage in common. The second has `share` of those that are asked about."""
        asked = list(dict.fromkeys(name for question in self.questions for name in question.relevant))
        order = np.random.default_rng(0).permutation(len(asked))
        held = {asked[at] for at in order[: max(1, round(share * len(asked)))]}
        parts = [type(self)(), type(self)()]
        for name, passage in self.passages.items():
            parts[name in held].passages[name] = passage
        for question in self.questions:
            inside = next(iter(question.relevant)) in held
            relevant = {name: grade for name, grade in question.relevant.items() if (name in held) == inside}
            parts[inside].questions.append(question._replace(relevant=relevant))
        return parts[0], parts[1]


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{value!r} where text should be")
    return value


def _read_squad(collection: Collection, articles: list[Any]) -> None:
    for paragraph in (paragraph for article in articles for paragraph in article["paragraphs"]):
        name = collection.add_passage(_text(paragraph["context"]))
        for asked in paragraph["qas"]:
            if not asked.get("is_impossible"):
                answers = [_text(answer["text"]) for answer in asked.get("answers", ())]
                collection.questions.append(Question(_text(asked["question"]), {name: 1}, answers))


def _field(record: Any, *names: str) -> Any:
    return next((record[key] for name in names if (key := key_of(record, name))), None)


def _read_pairs(collection: Collection, path: Path, text: str) -> None:
    for record, kind, number in records_of(path, text, "question") or ():
        question = _field(record, "question", "query")
        passage = _field(record, "passage", "context", "sentence", "text")
        if not all(isinstance(part, str) and part.strip() for part in (question, passage)):
            raise PocketError(f"{path}, {kind} {number}: give both a question and a passage, as text")
        answers = _field(record, "answer", "answers") or []
        answers = answers["text"] if isinstance(answers, dict) else answers
        listed = list(map(str, answers if isinstance(answers, list) else [answers]))
        collection.questions.append(Question(question, {collection.add_passage(passage): 1}, listed))


def _judgements(path: Path) -> Iterator[tuple[str, str, int]]:
    for number, row in enumerate(csv.reader(read_text(path).splitlines(), delimiter="\t"), 1):
        if len(row) == 3 and row[2].strip().lstrip("-").isdecimal():
            yield row[0].strip(), row[1].strip(), int(row[2])
        elif "".join(row).strip() and row[-1].strip().lower() != "score":
            raise PocketError(
                f"{path}, line {number}: write query id, corpus id and score, with tabs between"
            )


def _read_beir(collection: Collection, folder: Path, split: str) -> None:
    def records(stem: str) -> dict[str, Section]:
        path = min(folder.glob(f"{stem}.jsonl*"), default=folder / f"{stem}.jsonl")
        return {str(found.id): found._replace(id=str(found.id)) for found in read_records(path)}

    if not any(folder.glob("corpus.jsonl*")):
        raise ValueError("it has no corpus.jsonl")
    passages, queries, relevant = records("corpus"), records("queries"), dict[str, dict[str, int]]()
    if passages.keys() & collection.passages.keys():
        raise PocketError(f"{folder} repeats the ids of an earlier corpus: give one folder at a time")
    for query, passage, grade in _judgements(path := folder / "qrels" / f"{split}.tsv"):
        if query not in queries:
            raise PocketError(f"{path} judges query {query}, which queries.jsonl lacks: add it")
        if grade > 0:
            relevant.setdefault(query, {})[passage] = grade
    collection.passages |= passages
    collection.questions += [Question(queries[query].text, grades, []) for query, grades in relevant.items()]


def read_collection(paths: Paths, split: str) -> Collection:
    """`split` names the judgements of a BEIR folder."""
    collection = Collection()
    for path in as_paths(paths):
        before = len(collection.questions)
        try:
            if path.is_dir():
                _read_beir(collection, path, split)
            elif records_of(path, text := read_text(path), "question") is None:
                _read_squad(collection, json.loads(text)["data"])
            else:
                _read_pairs(collection, path, text)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, csv.Error) as error:
            raise PocketError(
                f"{path} is not in a known layout ({type(error).__name__}: {error}): "
                "give a SQuAD file, a BEIR folder, or JSONL with a question and a passage a line"
            ) from None
        if len(collection.questions) == before:
            raise PocketError(f"{path} has no question with a relevant passage: give one that has")
    return collection
