"""Stages that are pocketlm models, in the compiled runtime."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..data.tokenizer import Tokenizer
from ..errors import PocketError
from ..formats.reader import read_model
from ..model import load
from ..runtime.pooled import PooledModel
from .stages import Answer, Embedder, Reader, Reranker, firsts, spans

_LONGEST_ANSWER = 48  # tokens


def single(tokenizer: Tokenizer, ids: Sequence[int]) -> np.ndarray:
    return np.array([tokenizer.start_of_text, *ids])


def paired(
    tokenizer: Tokenizer, context: int, query: Sequence[int], passage: Sequence[int]
) -> list[np.ndarray]:
    """The query comes first, because a causal model's later tokens see the earlier."""
    start = [*single(tokenizer, query[: context // 3]), tokenizer.end_of_text]
    room = context - len(start)
    return [np.array([*start, *passage[span]]) for span in spans(len(passage), room, room // 5)]


def reader_prompt(question: str, passage: str) -> str:
    return f"{passage}\nQuestion: {question}\nAnswer:"


def _pooled(source: str, threads: int | None, head: str, stage: str) -> PooledModel:
    stored = read_model(source)
    if (stored.config.head, stored.config.pooling) != (head, "mean"):
        raise PocketError(f"{source} is no {stage}: give a model from `pocketlm train-stage {stage}`")
    return PooledModel(stored, threads)


class OwnEmbedder(Embedder):
    def __init__(self, source: str, threads: int | None) -> None:
        self._model = _pooled(source, threads, "embedding", "embedder")
        self.window = self._model.config.context - 1

    def _tokens(self, texts: Sequence[str], queries: bool) -> list[Sequence[int]]:
        return [ids.tolist() for ids in self._model.tokenizer.encode_all(texts)]

    def _vectors(self, windows: list[Sequence[int]]) -> np.ndarray:
        return self._model.outputs([single(self._model.tokenizer, ids) for ids in windows])


class OwnReranker(Reranker):
    def __init__(self, source: str, threads: int | None) -> None:
        self._model = _pooled(source, threads, "class", "reranker")

    def logits(self, query: str, passages: Sequence[str]) -> np.ndarray:
        tokenizer, context = self._model.tokenizer, self._model.config.context
        asked, *texts = (ids.tolist() for ids in tokenizer.encode_all([query, *passages]))
        pairs = [paired(tokenizer, context, asked, ids) for ids in texts]
        return np.maximum.reduceat(self._model.outputs([*itertools.chain(*pairs)])[:, 0], firsts(pairs))


class OwnReader(Reader):
    def __init__(self, source: str, threads: int | None) -> None:
        self._model = load(source, threads=threads)

    def read(self, question: str, passage: str) -> Answer:
        prompt = reader_prompt(question, passage)
        text = self._model.generate(prompt, max_tokens=_LONGEST_ANSWER, temperature=0, stop="\n")
        return Answer(text.strip(), self._model.score_continuations(prompt, [text])[0], None)
