"""How an index is built and searched."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from .base import Settings
from .training import Fraction

AUTO, NONE = "auto", "none"
STAGES = ("embedder", "reranker", "reader")
# What `auto` stands for. These get English text only.
ENGLISH_MODELS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "reader": "distilbert/distilbert-base-cased-distilled-squad",
}
FIXED_BY_THE_INDEX = ("embedder", "vectors", "passage_prefix")


class SearchSettings(Settings):
    embedder: str = AUTO
    reranker: str = AUTO
    reader: str = AUTO
    vectors: Literal["int8", "e8"] = "int8"
    passage_prefix: str = ""  # for embedders such as E5
    query_prefix: str = ""
    precision: Literal["int8", "float32"] = "int8"
    embedder_weight: Fraction = 0.5  # against BM25
    reranker_weight: NonNegativeFloat = 0.4  # of a logit, against the first stage
    rerank_margin: NonNegativeFloat = 0.35  # only what the first stage puts this close to its best
    rerank_depth: Annotated[int, Field(ge=1, le=1000)] = 20
    least_logit: float = -6.0  # below it, `ask` has found nothing

    def model_of(self, stage: str) -> str | None:
        return {AUTO: ENGLISH_MODELS[stage], NONE: None}.get(getattr(self, stage), getattr(self, stage))

    def applies(self, stage: str, english: bool) -> bool:
        return getattr(self, stage) != NONE and (english or getattr(self, stage) != AUTO)
