import io

import numpy as np
import pytest
import sentencepiece
import tokenizers
from conftest import prose
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pocketlm import PocketError
from pocketlm.data.distinct_words import encode_by_words
from pocketlm.data.tokenizer_kinds import TRAINABLE, make_tokenizer

TEXT = prose(3000)
AWKWARD = [
    "▁",
    " ",
    "\n",
    "\r\n",
    "\t",
    "\0",
    "<|endoftext|>",
    "</s>",
    "<unk>",
    "<0x41>",
    "ﬁ",
    "e\u0301",
    "\ud800",
    "the",
    "🙂",
]
strings = st.lists(st.one_of(st.text(max_size=8), st.sampled_from(AWKWARD)), max_size=12).map("".join)


def foreign_sentencepiece():
    """With the library's defaults: it normalises, adds a space and has no byte fallback."""
    model = io.BytesIO()
    lines = iter(TEXT.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=40, minloglevel=2
    )
    return model.getvalue()


def foreign_json(implementation):
    def make():
        tokenizer = implementation()
        tokenizer.train_from_iterator(
            [TEXT], vocab_size=300, special_tokens=["<unk>", "</s>"], show_progress=False
        )
        return tokenizer.to_str().encode()

    return make


FOREIGN = {
    "spm-file": foreign_sentencepiece,
    "byte-level-file": foreign_json(
        lambda: tokenizers.ByteLevelBPETokenizer(add_prefix_space=True, lowercase=True)
    ),
    "metaspace-file": foreign_json(tokenizers.SentencePieceBPETokenizer),
}


@pytest.fixture(scope="module", params=[*TRAINABLE, *FOREIGN])
def tokenizer(request, tmp_path_factory):
    if request.param in TRAINABLE:
        return make_tokenizer(request.param, [TEXT], 330)
    path = tmp_path_factory.mktemp("tokenizer") / "file"
    path.write_bytes(FOREIGN[request.param]())
    return make_tokenizer(str(path), [], 0)


@settings(max_examples=150)
@given(text=strings)
@example(text="".join(AWKWARD))
@example(text="  The ▁fox▁ ")
def test_any_string_round_trips_and_never_holds_the_end_token(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.end_of_text not in ids


def test_a_saved_tokenizer_gives_the_same_ids(tokenizer, tmp_path):
    (tmp_path / "saved").write_bytes(tokenizer.to_bytes())
    text = TEXT + "".join(AWKWARD)
    assert np.array_equal(make_tokenizer(str(tmp_path / "saved"), [], 0).encode(text), tokenizer.encode(text))


def test_all_but_bytes_shorten_familiar_text(tokenizer):
    assert (len(tokenizer.encode(TEXT)) < len(TEXT.encode())) == (tokenizer.kind != "byte")


def test_streaming_never_shows_half_a_character(tokenizer):
    decode, text = tokenizer.streaming_decoder(), "aé𓀀語🙂"
    assert "".join(decode(token) for token in tokenizer.encode(text)) == text


def test_a_long_text_gets_the_ids_that_the_library_gives_it_whole():
    text = TEXT.replace("fox", "fox\n\n  12  ")
    ours = make_tokenizer("bpe", [text], 400)
    assert (
        ours.encode(text).tolist() == tokenizers.Tokenizer.from_str(ours.to_bytes().decode()).encode(text).ids
    )


@pytest.mark.parametrize("kind", ["char", "bpe", "sentencepiece"])
def test_more_characters_than_the_vocabulary_has_room_for(kind):
    text = "".join(map(chr, range(0x4E00, 0x5600))) * 2
    tokenizer = make_tokenizer(kind, [text], 300)
    assert len(tokenizer) <= 300
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    "content", [b"{}", b"\x01junk", b"[1]", foreign_json(tokenizers.BertWordPieceTokenizer)()], ids=range(4)
)
def test_an_unusable_file_is_named(content, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(PocketError, match="bad is not a usable"):
        make_tokenizer(str(tmp_path / "bad"), [], 0)


SPACED = st.lists(
    st.sampled_from([*" \n\r\t\xa0\u3000\x1c\u180e.'1雨\ud800", "  ", " ", " ", "the", "'s", "fox"]),
    max_size=30,
)


@pytest.fixture(scope="module")
def merging_whitespace():
    return make_tokenizer("bpe", [prose(500) + "a.\n\n  b    c \n \n d\t \t e  \xa0 f's" * 50], 400)


@settings(max_examples=300)
@given(texts=st.lists(SPACED.map("".join), min_size=1, max_size=3))
def test_encoding_each_distinct_word_once_changes_no_id(merging_whitespace, texts):
    plainly, sizes = merging_whitespace.encode_all, np.array(list(map(len, merging_whitespace.pieces)))
    for text, ids in zip(texts, encode_by_words(texts, plainly, sizes), strict=True):
        assert merging_whitespace.decode(ids) == text
        assert "\ud800" in text or ids.tolist() == plainly([text])[0].tolist()
