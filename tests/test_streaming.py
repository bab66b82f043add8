"""Corpora that stream through the token store, and tables."""

import gzip

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from conftest import TINY, prose
from encoders import write_lines
from hypothesis import given
from hypothesis import strategies as st
from test_scale import assert_same_weights

import pocketlm
from pocketlm import PocketError, text
from pocketlm.data import stream
from pocketlm.data.batches import token_stream
from pocketlm.data.documents import read_documents
from pocketlm.data.tokenizer_kinds import make_tokenizer
from pocketlm.formats.token_store import TokenStore

DOCUMENTS = [prose(words, words) for words in (3, 4000, 1, 900, 20_000, 50)]
STREAMED = {"set": TINY | {"stream": True}, "device": "cpu"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("pocketlm.formats.token_store._ROOT", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "a.jsonl", [{"text": document} for document in ("", *DOCUMENTS, " ")])


def store_of(paths, hold_out=False):
    return TokenStore(stream.Source(paths, "text", None), hold_out, lambda _: None)


def tokens_of(store, tokenizer, limit=None):
    return store.tokens(tokenizer, limit, lambda _: None)


@given(
    st.text("aé山🙂\r\n", max_size=40), st.integers(4, 9), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
)
def test_blocks_may_end_anywhere(content, size, encoding):
    raw = content.encode(encoding)
    blocks = text.decoded((raw[at : at + size] for at in range(0, len(raw), size)), None, None)
    assert list(text.lines_of(blocks)) == content.replace("\r\n", "\n").replace("\r", "\n").split("\n")


@pytest.mark.parametrize("kind", ["bpe", "char", "sentencepiece"])
def test_the_store_holds_the_tokens_of_reading_it_whole(kind, data, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", 1001)
    monkeypatch.setattr("pocketlm.formats.token_store._BATCH_CHARACTERS", 9000)
    (plain := tmp_path / "b.txt.gz").write_bytes(
        gzip.compress(DOCUMENTS[1].replace("\n", "\r\n").encode("utf-16"))
    )
    tokenizer = make_tokenizer(kind, DOCUMENTS[:2], 320)
    expected = token_stream([*DOCUMENTS, DOCUMENTS[1]], tokenizer)
    assert np.array_equal(tokens_of(store_of([data, plain]), tokenizer), expected)


def test_validation_text_is_neither_trained_on_nor_fitted(data):
    store, tokenizer = store_of(data, hold_out=True), make_tokenizer("byte", [], 257)
    whole, part = (tokenizer.decode(tokens_of(store, tokenizer, limit)) for limit in (None, 20_000))
    valid = store.survey.valid
    assert (
        len(whole) + sum(map(len, valid)) == sum(map(len, DOCUMENTS)) and 20_000 < len(part) < len(whole) / 3
    )
    assert len(valid) > 1 and not any(piece in whole or piece in store.survey.sample for piece in valid)


def test_the_store_is_reused_until_its_input_changes_or_it_is_damaged(data, cache, monkeypatch):
    tokenizer = make_tokenizer("byte", [], 257)
    before = tokens_of(store_of(data), tokenizer).copy()
    with monkeypatch.context() as patch:
        patch.setattr(stream.Source, "pieces", None)
        assert np.array_equal(tokens_of(store_of(data), tokenizer), before)
    for path in (*cache.rglob("*.tokens"), *cache.rglob("*.safetensors")):
        path.write_bytes(path.read_bytes()[:-50] + bytes(50))
    assert np.array_equal(tokens_of(store_of(data), tokenizer), before)
    data.write_text(data.read_text().replace("fox", "cat"))
    assert "fox" not in tokenizer.decode(tokens_of(store_of(data), tokenizer))
    assert len(list(cache.rglob("*.tokens"))) == 1


def test_a_large_corpus_streams_unasked_and_resumes(data, tmp_path, monkeypatch):
    monkeypatch.setattr("pocketlm.training.sources._STREAMED_FROM", 1000)
    options = {
        "set": TINY | {"cooldown": 0, "warmup": 0, "weight_decay": 0, "embedding_decay": 0},
        "device": "cpu",
    }
    pocketlm.train(data, tmp_path / "whole", steps=8, **options)
    pocketlm.train(data, tmp_path / "parts", steps=4, **options)
    pocketlm.train(data, tmp_path / "parts", steps=8, resume=True, device="cpu")
    assert pocketlm.inspect(tmp_path / "parts")["run"]["settings"]["stream"]
    assert_same_weights(tmp_path / "whole", tmp_path / "parts", 0)
    write_lines(data, [{"text": document} for document in DOCUMENTS[1:]])
    with pytest.raises(PocketError, match="differs"):
        pocketlm.train(data, tmp_path / "parts", steps=9, resume=True)


def test_what_cannot_stream_is_refused(tmp_path):
    for record, message in (
        ({"prompt": "a", "completion": "b"}, "cannot be streamed"),
        ({"text": "a"}, "too few"),
    ):
        with pytest.raises(PocketError, match=message):
            pocketlm.train(write_lines(tmp_path / "a.jsonl", [record]), tmp_path / "m", steps=1, **STREAMED)


def test_parquet(tmp_path):
    table = pyarrow.table({"n": range(7), "Text": [*DOCUMENTS, None]})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet", row_group_size=2)
    assert read_documents(path) == read_documents(tmp_path) == DOCUMENTS
    with pytest.raises(PocketError, match="it has 'n', 'Text'"):
        read_documents(path, "body")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(PocketError, match="cannot read"):
        read_documents(path)


def test_data_sets_give_their_training_split(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "downloads")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    splits = {"train": DOCUMENTS[:3], "test": DOCUMENTS[3:]}
    parts = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    for name, part in parts.items():
        part.to_parquet(tmp_path / "repository" / f"{name}.parquet")
    for source in (tmp_path / "saved", f"hf:{tmp_path}/repository"):
        assert read_documents(source) == splits["train"]
    for source in (tmp_path / "saved/test", f"hf:{tmp_path}/repository:test"):
        assert read_documents(source) == splits["test"]
