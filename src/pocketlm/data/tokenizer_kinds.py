"""The kinds of tokenizer: how each is trained, stored and loaded."""

import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from ..config.model import MAX_VOCABULARY
from ..errors import PocketError
from ..extras import required
from ..text import utf8
from .distinct_words import INNER, encode_by_words
from .split import sample
from .tokenizer import END_OF_TEXT, Tokenizer, chunks, in_batches, without_surrogates

SMALLEST_VOCABULARY = 257
_SAMPLE_CHARACTERS = 2_000_000  # more text barely changes a small vocabulary, and costs seconds
_PIECE = 4096
_WORD_BATCH, _WORTH_SHARING = 2**22, 2**15  # characters
_SINGLE_BYTES = [bytes([byte]) for byte in range(256)]
# The split that llama.cpp calls `qwen2`.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _training_text(documents: list[str]) -> list[str]:
    """In short pieces, because merging is slow inside very long words, such as a genome on one line."""
    texts = (chunk for document in sample(documents, _SAMPLE_CHARACTERS) for chunk in chunks(document))
    return [
        without_surrogates(text[at : at + _PIECE]) for text in texts for at in range(0, len(text), _PIECE)
    ]


def _space_marked(piece: str) -> bytes:
    """The bytes of a piece in SentencePiece's notation."""
    return (
        bytes.fromhex(piece[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", piece) else utf8(piece.replace("▁", " "))
    )


class ByteTokenizer(Tokenizer):
    kind, file_name = "byte", "tokenizer.chars.json"

    def __init__(self, _content: bytes = b"[]") -> None:
        super().__init__(_SINGLE_BYTES, None)

    @classmethod
    def train(cls, _documents: list[str], _vocab_size: int) -> Self:
        return cls()

    def to_bytes(self) -> bytes:
        return b"[]"

    def _propose(self, texts: list[str]) -> list[list[int]]:
        return [list(utf8(text)) for text in texts]


class CharTokenizer(Tokenizer):
    """The 256 bytes, which cover ASCII and anything unseen, then one token for each other character."""

    kind, file_name = "char", "tokenizer.chars.json"

    def __init__(self, content: bytes) -> None:
        self._characters = json.loads(content)
        self._ids = {character: [256 + index] for index, character in enumerate(self._characters)}
        super().__init__([*_SINGLE_BYTES, *map(utf8, self._characters)], None)

    @classmethod
    def train(cls, documents: list[str], vocab_size: int) -> Self:
        counts = Counter(character for text in documents for character in re.sub("[\0-\x7f]+", "", text))
        return cls(json.dumps(sorted(dict(counts.most_common(vocab_size - SMALLEST_VOCABULARY)))).encode())

    def to_bytes(self) -> bytes:
        return json.dumps(self._characters).encode()

    def _propose(self, texts: list[str]) -> list[list[int]]:
        return [
            list(text.encode())
            if text.isascii()
            else [token for c in text for token in self._ids.get(c) or utf8(c)]
            for text in texts
        ]


def byte_level_alphabet() -> dict[int, int]:
    """GPT-2's stand-in characters, mapped back to the bytes they stand for."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return {256 + index: byte for index, byte in enumerate(b for b in range(256) if b not in printable)}


def _untrained() -> Any:
    splitters, inner = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = splitters.Sequence(
        [
            splitters.Split(tokenizers.Regex(SPLIT_PATTERN), "isolated"),
            splitters.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    inner.decoder = tokenizers.decoders.ByteLevel()
    return inner


class BpeTokenizer(Tokenizer):
    """A `tokenizers` file: byte-level BPE, or a vocabulary in SentencePiece's notation."""

    kind, file_name = "bpe", "tokenizer.json"

    def __init__(self, content: bytes) -> None:
        spec = json.loads(content, object_hook=self._without_added_space)
        byte_level = "ByteLevel" in json.dumps([spec["pre_tokenizer"], spec["decoder"]])
        if not byte_level and "▁" not in json.dumps(
            [spec["pre_tokenizer"], spec["normalizer"]], ensure_ascii=False
        ):
            raise ValueError("it drops whitespace, so text cannot be restored from its tokens")
        self._content, self.byte_level = content, byte_level
        self.spec = spec | {"truncation": None, "padding": None}
        self._inner = tokenizers.Tokenizer.from_str(json.dumps(self.spec))
        self._inner.encode_special_tokens = True  # text that spells a special token stays text
        vocabulary, alphabet = self._inner.get_vocab(), byte_level_alphabet()
        added = self._inner.get_added_tokens_decoder()
        pieces = [b""] * (max(vocabulary.values()) + 1)
        for name, index in vocabulary.items():
            if index in added:
                pieces[index] = b"" if added[index].special else utf8(name)
            else:
                pieces[index] = (
                    name.translate(alphabet).encode("latin-1") if byte_level else _space_marked(name)
                )
        special = {token.content: index for index, token in added.items() if token.special}
        self.own_tokens = len(pieces)
        super().__init__(pieces, special.get(END_OF_TEXT, special.get("</s>")))
        ours = json.loads(_untrained().to_str())
        self._by_words = (
            self.kind == "bpe"
            and len(special) == len(added)
            and all(spec[part] == ours[part] for part in ("normalizer", "pre_tokenizer"))
        )

    @staticmethod
    def _without_added_space(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") == "Prepend":
            return {"type": "Sequence", "normalizers": []}
        changes: dict[str, dict[str, Any]] = {
            "ByteLevel": {"add_prefix_space": False},
            "Metaspace": {"prepend_scheme": "never"},
        }
        return part | changes.get(str(part.get("type")), {})

    @classmethod
    def train(cls, documents: list[str], vocab_size: int) -> Self:
        inner = _untrained()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            max_token_length=64,
            show_progress=False,
        )
        inner.train_from_iterator(_training_text(documents), trainer)
        return cls(inner.to_str().encode())

    def to_bytes(self) -> bytes:
        return self._content

    def _encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        plainly = super()._encode_all

        def encode(batch: list[str]) -> list[np.ndarray]:
            size = sum(map(len, batch))
            if size < max(_WORTH_SHARING, 200 * len(batch)) or any(INNER in text for text in batch):
                return plainly(batch)
            return encode_by_words(batch, plainly, np.fromiter(map(len, self.pieces), np.int32))

        return in_batches(texts, encode, _WORTH_SHARING, _WORD_BATCH) if self._by_words else plainly(texts)

    def _propose(self, texts: list[str]) -> list[list[int]]:
        encodings = self._inner.encode_batch_fast(
            list(map(without_surrogates, texts)), add_special_tokens=False
        )
        return [encoding.ids for encoding in encodings]


class ImportedTokenizer(BpeTokenizer):
    """A pretrained model's. It gives the ids that Transformers gives, even where those lose a character."""

    kind, file_name = "imported", "tokenizer.imported.json"

    def __init__(self, content: bytes) -> None:
        whole = json.loads(content)
        super().__init__(json.dumps(whole["tokenizer"]).encode())
        size, self.start_of_text, self.end_of_text = (int(whole[key]) for key in ("size", "start", "end"))
        if (
            not 0
            <= min(self.start_of_text, self.end_of_text)
            <= max(self.start_of_text, self.end_of_text)
            < size
        ):
            raise ValueError("its special tokens are not in its vocabulary")
        if not self.own_tokens <= size <= MAX_VOCABULARY:
            raise ValueError(f"it has {self.own_tokens} tokens and its model {size}")
        self.pieces = self.pieces[: self.own_tokens] + [b""] * (size - self.own_tokens)
        self._content, self.spec = content, whole["tokenizer"] | {"truncation": None, "padding": None}
        self.chat_template = whole["chat_template"] if isinstance(whole["chat_template"], str) else None
        original = tokenizers.Tokenizer.from_str(json.dumps(self.spec))
        self.opens_prompts = original.encode("a").ids[:1] == [self.start_of_text]
        spelled = (self.spell(original.encode(text, add_special_tokens=False).ids) for text in ("a", " a"))
        self._adds_space = [raw.startswith(b" " * count) for count, raw in enumerate(spelled, 1)]

    def as_a_beginning(self, text: str) -> str:
        return " " * bool(text and self._adds_space[text.startswith(" ")]) + text

    def _mended(self, text: str, ids: list[int]) -> list[int]:
        return ids


def _sentencepiece() -> Any:
    required("sentencepiece.sentencepiece_model_pb2", "sentencepiece protobuf")
    return required("sentencepiece")


class SentencePieceTokenizer(Tokenizer):
    kind, file_name = "sentencepiece", "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        library = _sentencepiece()
        model = library.sentencepiece_model_pb2.ModelProto.FromString(content)
        # Normalising would change the text.
        model.normalizer_spec.ClearField("precompiled_charsmap")
        model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
        self._content, self.model = content, model
        self.merges_pairs = model.trainer_spec.model_type == model.trainer_spec.BPE
        self._inner = library.SentencePieceProcessor(model_proto=model.SerializeToString())
        pieces = [
            b"" if item.type in (item.CONTROL, item.UNKNOWN) else _space_marked(item.piece)
            for item in model.pieces
        ]
        super().__init__(pieces, self._inner.eos_id() if self._inner.eos_id() >= 0 else None)

    @classmethod
    def train(cls, documents: list[str], vocab_size: int) -> Self:
        texts, model = _training_text(documents), io.BytesIO()
        # Its trainer fails unless every character that it keeps has a place; the rest go as bytes.
        counts = Counter("".join(texts))
        room = vocab_size - SMALLEST_VOCABULARY - 2
        if room < 2:
            raise PocketError(f"vocab_size {vocab_size} is too small for SentencePiece: give 300 or more")
        rare = {ord(character): " " for character, _ in counts.most_common()[room - 1 :]}
        _sentencepiece().SentencePieceTrainer.train(
            sentence_iterator=(text.translate(rare) for text in texts),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=4 * _PIECE,
            bos_id=-1,
            eos_id=1,
            minloglevel=2,
        )
        return cls(model.getvalue())

    def to_bytes(self) -> bytes:
        return self._content

    def _propose(self, texts: list[str]) -> list[list[int]]:
        return [self._inner.encode(without_surrogates(text)) for text in texts]


TRAINABLE: dict[str, Any] = {
    kind.kind: kind for kind in (ByteTokenizer, CharTokenizer, BpeTokenizer, SentencePieceTokenizer)
}
KINDS = TRAINABLE | {ImportedTokenizer.kind: ImportedTokenizer}


def parse_tokenizer(kind: str, content: bytes, source: Path) -> Tokenizer:
    try:
        return KINDS[kind](content)
    except PocketError:
        raise
    except Exception as error:  # the libraries raise bare Exception
        raise PocketError(
            f"{source} is not a usable {kind} tokenizer ({error}): "
            "give a tokenizer.json or a SentencePiece .model"
        ) from None


def make_tokenizer(name: str, documents: list[str], vocab_size: int) -> Tokenizer:
    """Train the named kind with at most `vocab_size` tokens, or load the named file."""
    if name in TRAINABLE:
        if vocab_size < SMALLEST_VOCABULARY:
            raise PocketError(
                f"vocab_size is {vocab_size}: give at least {SMALLEST_VOCABULARY}, a token for each byte"
            )
        return KINDS[name].train(documents, vocab_size)
    path = Path(name)
    if not path.is_file():
        raise PocketError(f"tokenizer {name!r} is neither a file nor one of {', '.join(TRAINABLE)}")
    content = path.read_bytes()
    return parse_tokenizer(
        {b"{": "bpe", b"[": "char"}.get(content.lstrip()[:1], "sentencepiece"), content, path
    )
