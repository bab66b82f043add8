"""Stages from Hugging Face: sentence embedders, cross-encoders and extractive readers."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from ..data.tokenizer import without_surrogates
from ..errors import PocketError
from ..formats.bert import read_bert
from ..formats.files import damaged
from ..formats.hub import hub_folder, read_json
from ..runtime.bert import BertRuntime, Tokens
from ..threads import usable_threads
from .stages import Answer, Embedder, Reader, Reranker, firsts, spans

_LONGEST_ANSWER = 30  # tokens
_SHORTEST_WINDOW = 16


class _Encoder:
    def __init__(self, source: str) -> None:
        self.folder = hub_folder(source)
        self.bert, path = read_bert(self.folder), self.folder / "tokenizer.json"
        try:
            self._tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises bare Exception
            raise damaged(path, error) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # text that spells [SEP] stays text
        self._templates = [self._template(*["a"] * count) for count in (1, 2)]

    def _template(self, *texts: str) -> list[tuple[int | None, int, int]]:
        """For each part: the text that goes there or else None, the special token, and the segment."""
        sample = self._tokenizer.encode(*texts)
        parts = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        merged = ((text, token if text is None else 0, segment) for text, token, segment in parts)
        return [
            part for same, run in itertools.groupby(merged) for part in (run if same[0] is None else [same])
        ]

    def start(self, threads: int | None, first_only: bool, quantised: bool) -> None:
        self.runtime = BertRuntime(self.bert, usable_threads(threads), first_only, quantised)
        if self.runtime.longest < _SHORTEST_WINDOW:
            raise damaged(self.folder, f"it has positions for {self.runtime.longest} tokens")

    def encode(self, text: str) -> Any:
        return self._tokenizer.encode(without_surrogates(text), add_special_tokens=False)

    def joined(self, *texts: Sequence[int]) -> tuple[Tokens, int]:
        """The texts between their special tokens, and where the last text starts."""
        ids, segments, start = list[int](), list[int](), 0
        for text, token, segment in self._templates[len(texts) - 1]:
            part, start = ([token], start) if text is None else (texts[text], len(ids))
            ids += part
            segments += [segment] * len(part)
        return (ids, segments), start

    def paired(self, query: Sequence[int], passage: Sequence[int]) -> list[tuple[Tokens, int, slice]]:
        """The query with each window of the passage: the tokens, where the window starts, and its span."""
        query = query[: self.runtime.longest // 3]
        room = self.runtime.longest - len(self.joined(query, [])[0][0])
        return [(*self.joined(query, passage[span]), span) for span in spans(len(passage), room, room // 5)]


class PretrainedEmbedder(Embedder):
    def __init__(self, source: str, threads: int | None, quantised: bool) -> None:
        self._encoder = encoder = _Encoder(source)
        modules = read_json(encoder.folder / "modules.json", [])
        pooling = read_json(encoder.folder / "1_Pooling" / "config.json", {})
        modes = {key for key, on in pooling.items() if key.startswith("pooling_mode_") and on}
        modes = {str(pooling["pooling_mode"])} if "pooling_mode" in pooling else modes
        steps = {str(module.get("type")).rpartition(".")[2] for module in modules if isinstance(module, dict)}
        first_only = modes in ({"cls"}, {"pooling_mode_cls_token"})
        unknown = steps - {"Transformer", "Pooling", "Normalize"}
        unknown |= set() if first_only else modes - {"mean", "pooling_mode_mean_tokens"}
        if unknown:
            raise PocketError(f"{source} embeds with {min(unknown)}, which pocketlm lacks: choose another")
        encoder.start(threads, first_only, quantised)
        trained = read_json(encoder.folder / "sentence_bert_config.json", {}).get("max_seq_length")
        limits = (encoder.runtime.longest, trained if isinstance(trained, int) else None)
        longest = max(_SHORTEST_WINDOW, min(filter(None, limits)))
        self.window = longest - len(encoder.joined([])[0][0])
        prompts = read_json(encoder.folder / "config_sentence_transformers.json", {}).get("prompts") or {}
        self._prompts = prompts.get("document") or prompts.get("passage") or "", prompts.get("query") or ""

    def _tokens(self, texts: Sequence[str], queries: bool) -> list[Sequence[int]]:
        return [self._encoder.encode(self._prompts[queries] + text).ids for text in texts]

    def _vectors(self, windows: list[Sequence[int]]) -> np.ndarray:
        states = self._encoder.runtime.states([self._encoder.joined(ids)[0] for ids in windows])
        return np.array([rows.mean(0) for rows in states])


class PretrainedReranker(Reranker):
    def __init__(self, source: str, threads: int | None, quantised: bool) -> None:
        self._encoder = encoder = _Encoder(source)
        tensors = encoder.bert.tensors
        self._last = "classifier.out_proj" if "classifier.out_proj.weight" in tensors else "classifier"
        inner = ("classifier.dense", "pre_classifier", "pooler.dense")
        self._inner = next((name for name in inner if f"{name}.weight" in tensors), "")
        if not self._inner or np.size(tensors.get(f"{self._last}.bias", ())) != 1:
            raise PocketError(f"{source} is no reranker: give a cross-encoder with one output")
        encoder.start(threads, True, quantised)

    def logits(self, query: str, passages: Sequence[str]) -> np.ndarray:
        encoder, asked = self._encoder, self._encoder.encode(query).ids
        pairs = [encoder.paired(asked, encoder.encode(passage).ids) for passage in passages]
        states = encoder.runtime.states([tokens for windows in pairs for tokens, _, _ in windows])
        inner = encoder.bert.dense(self._inner, np.concatenate(list(states)))
        inner = inner.clip(0) if self._inner == "pre_classifier" else np.tanh(inner)
        return np.maximum.reduceat(encoder.bert.dense(self._last, inner, 1)[:, 0], firsts(pairs))


class PretrainedReader(Reader):
    def __init__(self, source: str, threads: int | None, quantised: bool) -> None:
        self._encoder = _Encoder(source)
        if "qa_outputs.weight" not in self._encoder.bert.tensors:
            raise PocketError(f"{source} is no reader: give a model for extractive question answering")
        self._encoder.start(threads, False, quantised)

    def read(self, question: str, passage: str) -> Answer:
        encoder, best = self._encoder, Answer("", -np.inf, None)
        encoded = encoder.encode(passage)
        offsets, words = encoded.offsets, encoded.word_ids
        windows = encoder.paired(encoder.encode(question).ids, encoded.ids) if offsets else []
        states = encoder.runtime.states([tokens for tokens, _, _ in windows])
        for (_, at, span), rows in zip(windows, states, strict=True):
            length = span.stop - span.start
            starts, ends = encoder.bert.dense("qa_outputs", rows[at : at + length], 2).T
            allowed = np.tri(length, k=_LONGEST_ANSWER - 1, dtype=bool) & ~np.tri(length, k=-1, dtype=bool)
            scores = np.where(allowed, starts[:, None] + ends, -np.inf)
            first, last = (span.start + index for index in divmod(int(scores.argmax()), length))
            if scores.max() > best.score:
                start, stop = offsets[first][0], offsets[last][1]
                if passage[start:stop].isascii():  # whole words, where there are spaces to tell them by
                    start, stop = (
                        encoded.word_to_chars(words[first])[0],
                        encoded.word_to_chars(words[last])[1],
                    )
                text = passage[start:stop].lstrip()
                best = Answer(text, float(scores.max()), stop - len(text))
        return best
