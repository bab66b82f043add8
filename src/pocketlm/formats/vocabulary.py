"""Our tokenizers in the terms of the `tokenizers` library and of llama.cpp."""

import json
from typing import Any, NamedTuple

import tokenizers

from ..data.tokenizer import END_OF_TEXT, Tokenizer
from ..data.tokenizer_kinds import (
    SPLIT_PATTERN,
    BpeTokenizer,
    ByteTokenizer,
    SentencePieceTokenizer,
    byte_level_alphabet,
)
from ..errors import PocketError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # SentencePiece's, and llama.cpp's
_STAND_INS = {byte: code for code, byte in byte_level_alphabet().items()}
_LLAMA3_PATTERN = SPLIT_PATTERN.replace(r"\p{N}|", r"\p{N}{1,3}|", 1)
_SPLITS = {
    (SPLIT_PATTERN,): "qwen2",
    (_LLAMA3_PATTERN,): "llama-bpe",
    ("gpt-2",): "gpt-2",
    ("digits", "gpt-2"): "smollm",
}


class Vocabulary(NamedTuple):
    """`split` names llama.cpp's rule for byte-level BPE; without one, tokens merge by their `scores`."""

    tokens: list[str]
    kinds: list[int]
    merges: list[str]
    scores: list[float]
    split: str | None


def _byte_level(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_STAND_INS)


def _marked(tokenizer: Tokenizer) -> Vocabulary:
    """SentencePiece's notation, for it and for characters."""
    own = tokenizer.model.pieces if isinstance(tokenizer, SentencePieceTokenizer) else ()
    rows = [(item.piece, item.type, item.score) for item in own]
    for index, piece in enumerate(tokenizer.pieces[len(rows) :], len(rows)):
        if not piece:
            rows.append((END_OF_TEXT, CONTROL, 0.0))
        elif len(piece) == 1 and (own or piece[0] > 127 or piece[0] < 32):
            rows.append((f"<0x{piece[0]:02X}>", BYTE, 0.0))
        elif (text := piece.decode(errors="replace")) == "▁" or text.encode() != piece:
            rows.append((f"<unused {index}>", UNUSED, 0.0))
        else:
            rows.append((text.replace(" ", "▁"), NORMAL, 0.0))
    tokens, kinds, scores = map(list, zip(*rows, strict=True))
    plain = {token: score for token, kind, score in rows if kind == NORMAL}
    merges = [
        f"{token[:cut]} {token[cut:]}"
        for token in sorted(plain, key=lambda token: -plain[token])
        for cut in range(1, len(token))
        if token[:cut] in plain and token[cut:] in plain
    ]
    if isinstance(tokenizer, SentencePieceTokenizer) and not tokenizer.merges_pairs:
        raise PocketError(
            "only a BPE SentencePiece model can be exported: train with --tokenizer sentencepiece"
        )
    return Vocabulary(tokens, kinds, merges, scores, None)


def _extended_spec(tokenizer: BpeTokenizer) -> dict[str, Any]:
    """With the tokens that we added at its end."""
    spec = json.loads(json.dumps(tokenizer.spec))
    for index in range(tokenizer.own_tokens, len(tokenizer) * (tokenizer.kind != "imported")):
        if tokenizer.pieces[index] and not (tokenizer.byte_level and spec["model"]["type"] == "BPE"):
            raise PocketError("its tokenizer has no token for some bytes: train with --tokenizer bpe")
        if spec["model"]["type"] == "BPE":
            spec["model"]["vocab"][_byte_level(tokenizer.pieces[index]) or END_OF_TEXT] = index
    return spec


def library_tokenizer(tokenizer: Tokenizer) -> Any:
    """A `tokenizers` object that gives our ids, after the start token if a prompt gets one."""
    models, decoders = tokenizers.models, tokenizers.decoders
    if isinstance(tokenizer, BpeTokenizer):
        result = tokenizers.Tokenizer.from_str(json.dumps(_extended_spec(tokenizer)))
    elif isinstance(tokenizer, ByteTokenizer):
        names = {_byte_level(piece) or END_OF_TEXT: index for index, piece in enumerate(tokenizer.pieces)}
        result = tokenizers.Tokenizer(models.BPE(names, []))
        result.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        result.decoder = decoders.ByteLevel()
    else:
        tokens, kinds, merges, *_ = _marked(tokenizer)
        pairs = [merge.partition(" ")[::2] for merge in merges]
        result = tokenizers.Tokenizer(
            models.BPE({token: index for index, token in enumerate(tokens)}, pairs, byte_fallback=True)
        )
        result.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        result.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
        result.add_special_tokens(
            [t for t, kind in zip(tokens, kinds, strict=True) if kind in (UNKNOWN, CONTROL)]
        )
    if tokenizer.kind != "imported":
        end = result.id_to_token(tokenizer.end_of_text) or END_OF_TEXT
        result.add_special_tokens([end])
        result.post_processor = tokenizers.processors.TemplateProcessing(
            single=[end, "$A"], pair=[end, "$A", end, "$B"], special_tokens=[(end, tokenizer.end_of_text)]
        )
    return result


def _split_of(spec: dict[str, Any]) -> str | None:
    splitter, steps = spec["pre_tokenizer"] or {}, []
    for step in splitter.get("pretokenizers", [splitter]):
        if step.get("type") == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
            steps.append(step["pattern"].get("Regex"))
        elif step.get("type") == "Digits" and step["individual_digits"]:
            steps.append("digits")
        elif step.get("type") != "ByteLevel" or step["add_prefix_space"]:
            return None
        elif step.get("use_regex", True):
            steps.append("gpt-2")
    name, normaliser = _SPLITS.get(tuple(steps)), (spec["normalizer"] or {}).get("type", "NFC")
    whole_words = spec["model"].get("ignore_merges", False)
    return name if normaliser == "NFC" and (name == "llama-bpe" or not whole_words) else None


def gguf_vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    if not isinstance(tokenizer, BpeTokenizer | ByteTokenizer):
        return _marked(tokenizer)
    library = library_tokenizer(tokenizer)
    spec, added = json.loads(library.to_str()), library.get_added_tokens_decoder()
    split = "qwen2" if isinstance(tokenizer, ByteTokenizer) else _split_of(spec)
    if spec["model"]["type"] != "BPE" or split is None:
        raise PocketError(
            "llama.cpp has no rule that splits text as its tokenizer does: "
            "export as hf, or train with --tokenizer bpe"
        )
    names = [library.id_to_token(index) for index in range(len(tokenizer))]
    kinds = [
        UNUSED
        if name is None
        else NORMAL
        if index not in added
        else CONTROL
        if added[index].special
        else USER_DEFINED
        for index, name in enumerate(names)
    ]
    tokens = [f"<unused {index}>" if name is None else name for index, name in enumerate(names)]
    # llama.cpp wants at least one merge, so bytes get one that can never apply.
    merges = [" ".join(pair) for pair in spec["model"]["merges"]] or [f"{END_OF_TEXT} {END_OF_TEXT}"]
    return Vocabulary(tokens, kinds, merges, [], split)
