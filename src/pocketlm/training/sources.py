"""A run's text: in memory, or streamed through the token store if it is large."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..config.training import TrainingConfig
from ..data.corpus import Corpus, read_corpus
from ..data.documents import Paths, read_documents, stream_documents
from ..data.records import Prompted
from ..data.stream import Source
from ..data.tokenizer import Tokenizer
from ..errors import PocketError
from ..formats.token_store import TokenStore
from ..progress import progress_bar
from .training_text import TrainingText

_STREAMED_FROM = 2**27  # bytes of text
_COMPRESSED = 3  # a guess at how much a compressed file holds for its size


@dataclass
class RunText:
    sample: list[str]  # the training text, or an even part of it
    whole: float  # how many times larger that text is than the sample
    valid: list[str]
    fingerprint: str
    _tokenize: Callable[[Tokenizer, int | None], TrainingText]
    _done: TrainingText | None = None

    def tokenized(self, tokenizer: Tokenizer, limit: int | None) -> TrainingText:
        """A run has one tokenizer and one limit, so this is done once."""
        self._done = self._done or self._tokenize(tokenizer, limit)
        return self._done


def should_stream(source: Source, config: TrainingConfig) -> bool:
    plain = (config.schedule, config.split, config.valid_fraction) == ("windows", "spread", None)
    if config.stream and not plain:
        raise PocketError(
            "stream takes no schedule, split or valid_fraction: leave them out, and give --valid"
        )
    if config.stream is not None or not plain:
        return bool(config.stream)
    files = [path for path in source.files() if path.is_file()]
    packed = (".gz", ".parquet")
    if (
        sum(path.stat().st_size * (_COMPRESSED if path.suffix in packed else 1) for path in files)
        < _STREAMED_FROM
    ):
        return False
    first, _ = next(
        stream_documents(source.paths, source.text_field, source.encoding, lambda _: None), ("", True)
    )
    return not isinstance(first, Prompted)


def run_text(
    source: Source, valid: Paths | None, config: TrainingConfig, stream: bool, progress: bool
) -> RunText:
    reading = (source.text_field, source.encoding)
    if not stream:
        corpus = read_corpus(source.paths, valid, config.valid_fraction, config.split, *reading)
        return RunText(
            corpus.train, 1, corpus.valid, corpus.fingerprint(), partial(TrainingText, corpus.train)
        )
    held_out = read_documents(valid, *reading) if valid else []
    with progress_bar("Reading", progress) as update:
        store = TokenStore(source, not valid, lambda share: update(share, ""))

    def tokenized(tokenizer: Tokenizer, limit: int | None) -> TrainingText:
        with progress_bar("Tokenizing", progress) as update:
            return TrainingText(
                store.tokens(tokenizer, limit, lambda share: update(share, "")), tokenizer, None
            )

    found = store.survey
    fingerprint = Corpus([found.fingerprint], held_out).fingerprint()
    whole = found.characters / sum(map(len, found.sample))
    return RunText(found.sample, whole, held_out or found.valid, fingerprint, tokenized)
