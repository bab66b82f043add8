"""Prompt and completion records, of which only the completion is learned and scored."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from .tokenizer import Tokenizer


class Prompted(str):
    """A document that begins with a prompt."""

    start: int  # of the completion

    def __new__(cls, prompt: str, completion: str) -> Self:
        document = super().__new__(cls, prompt + completion)
        document.start = len(prompt)
        return document


def completion_of(document: str) -> str:
    return document[document.start :] if isinstance(document, Prompted) else document


def encode_parts(documents: Sequence[str], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """What is given, from the start token on, and what is to be predicted.

    A prompt is tokenized apart from its completion, as it is when a model generates.
    """
    prompts = [document[: document.start] if isinstance(document, Prompted) else "" for document in documents]
    distinct = list(set(prompts))
    given = {
        prompt: tokenizer.opened(ids)
        for prompt, ids in zip(distinct, tokenizer.encode_all(distinct), strict=True)
    }
    completions = tokenizer.encode_all([completion_of(document) for document in documents], any(distinct))
    return zip((given[prompt] for prompt in prompts), completions, strict=True)
