"""A tokenized corpus, and the objective that its kind and the settings call for."""

import logging

import numpy as np
import torch

from ..config.training import RunConfig
from ..data.batches import token_stream
from ..data.records import Prompted, encode_parts
from ..data.split import sample
from ..data.tokenizer import Tokenizer
from ..data.trie import MAX_DEPTH
from ..errors import PocketError
from ..evaluation.rolling import rolling_windows
from ..formats.trie_store import cached_trie
from .completions import Completions
from .loop import Objective
from .next_token import NextToken

log = logging.getLogger(__name__)


class TrainingText:
    def __init__(self, text: list[str] | np.ndarray, tokenizer: Tokenizer, limit: int | None) -> None:
        """From documents, or from a stream of tokens."""
        self._start, self._end = tokenizer.start_of_text, tokenizer.end_of_text
        self._records: list[tuple[np.ndarray, np.ndarray]] = []
        if not isinstance(text, np.ndarray):
            if isinstance((text := sample(text, limit))[0], Prompted):
                self._records, text = list(encode_parts(text, tokenizer)), []
            text = token_stream(text, tokenizer)
        self._stream = text
        self.record_lengths = [len(given) + len(completion) for given, completion in self._records]
        self.tokens = sum(self.record_lengths) or len(self._stream) - 1

    def check(self, run: RunConfig) -> None:
        if run.training.accumulate > run.training.batch_size:
            raise PocketError(f"a batch has {run.training.batch_size} rows to divide: lower accumulate")
        if self._records and (run.training.schedule != "windows" or run.training.compile):
            raise PocketError(
                "prompt and completion records need schedule=windows and compile=false: set those"
            )
        if run.training.schedule != "windows" and run.model.context > MAX_DEPTH:
            raise PocketError(f"a trie is at most {MAX_DEPTH} deep: lower context from {run.model.context}")
        if not self._records and run.model.context > self.tokens:
            raise PocketError(f"the text has {self.tokens} tokens: lower context from {run.model.context}")

    def objective(self, run: RunConfig, device: torch.device) -> Objective:
        self.check(run)
        context, schedule = run.model.context, run.training.schedule
        if self._records:
            if cut := sum(length > context for length in self.record_lengths):
                log.warning("%d records pass the context of %d tokens, and lose their start.", cut, context)
            parts = ((given, np.append(completion, self._end)) for given, completion in self._records)
            return Completions(
                [window for part in parts for window in rolling_windows(*part, context)], run, device
            )
        if schedule == "windows":
            return NextToken(self._stream, self._end, run, device, self._start)
        from .fresh_samples import FreshSamples
        from .subtrees import Subtrees  # it loads SciPy

        trie = cached_trie(self._stream, context, self._end)
        return (
            FreshSamples(trie, run, device) if schedule == "fresh" else Subtrees(trie, run, device, self._end)
        )
