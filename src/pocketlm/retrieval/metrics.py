"""How good a ranking or an answer is."""

import math
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence

DEPTH = 100  # of the rankings that MRR looks through
_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _gain(grades: Sequence[int]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in enumerate(grades[:10], 1))


def ranking_scores(ranking: Sequence[str], relevant: Mapping[str, int]) -> dict[str, float]:
    """As trec_eval has them: recall is the share of the relevant passages found, and gains are linear."""
    grades = [relevant.get(name, 0) for name in ranking]
    return {
        "recall_at_1": sum(map(bool, grades[:1])) / len(relevant),
        "recall_at_5": sum(map(bool, grades[:5])) / len(relevant),
        "mrr": next((1 / rank for rank, grade in enumerate(grades, 1) if grade), 0.0),
        "ndcg_at_10": _gain(grades) / _gain(sorted(relevant.values(), reverse=True)),
    }


def _answer_words(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_PUNCTUATION)).split()


def answer_scores(answer: str, truths: Sequence[str]) -> dict[str, float]:
    """SQuAD's measures: the best over the true answers, blind to case, punctuation and articles."""
    ours, theirs = _answer_words(answer), list(map(_answer_words, truths))
    shared = [(Counter(ours) & Counter(words)).total() / (len(ours) + len(words) or 1) for words in theirs]
    return {"exact_match": float(ours in theirs), "f1": max(2 * max(shared), float(ours in theirs))}


def means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {key: sum(row[key] for row in rows) / len(rows) for key in (rows[0] if rows else ())}
