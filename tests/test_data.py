import gzip
import json
from collections import Counter

import numpy as np
import pytest
from conftest import prose
from hypothesis import given
from hypothesis import strategies as st

from pocketlm import PocketError, text
from pocketlm.data.batches import Windows
from pocketlm.data.documents import read_documents
from pocketlm.data.split import hold_out

CLEAN = "Café au lait\nsecond line\n"


def written(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content) if name.lower().endswith(".gz") else content)
    return path


@pytest.mark.parametrize("name", ["a.txt", "A.TXT.GZ"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_as_people_save_it(name, ending, encoding, tmp_path):
    assert read_documents(written(tmp_path, name, CLEAN.replace("\n", ending).encode(encoding))) == [CLEAN]


def test_a_legacy_encoding_is_asked_for_not_guessed(tmp_path):
    path = written(tmp_path, "old.txt", f"first\n{CLEAN}".encode("cp1252"))
    with pytest.raises(PocketError, match=r"old.txt, line 2: not utf-8.*--encoding"):
        read_documents(path)
    assert read_documents(path, encoding="cp1252") == [f"first\n{CLEAN}"]


@given(texts=st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5), escaped=st.booleans())
def test_jsonl_keeps_each_text_exactly(texts, escaped, tmp_path_factory):
    lines = [json.dumps({"id": 1, "Text": item}, ensure_ascii=escaped) for item in [*texts, "a\u2028b", None]]
    path = written(tmp_path_factory.mktemp("data"), "rows.JSONL.gz", "\r\n\r\n".join(lines).encode())
    assert read_documents(path) == [*texts, "a\u2028b"]


def test_a_folder_is_read_in_order_without_hidden_files_models_or_binaries(tmp_path, caplog):
    files = {"b.md": b"b", "a.txt": b"a", "sub/c.jsonl": b'{"text": "c"}', ".env": b"key", ".git/x": b"x"}
    files |= {"photo.png": b"\x89PNG\0", "model/model.safetensors": b"x", "model/config.json": b"{}"}
    for name, content in files.items():
        written(tmp_path, name, content)
    assert read_documents(tmp_path) == ["a", "b", "c"]
    assert "photo.png" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b" \n\n", "a.txt is empty"),
        ("a.txt", bytes(range(256)), "a.txt is a binary file"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", b"[" * 100_000, "a.jsonl, line 1: not JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1: no field 'text'.*'body'.*--text-field"),
        ("a.jsonl", b'{"text": 3}', "line 1: field 'text' is not a string"),
        ("a.jsonl", b"[1]", "line 1: not an object"),
    ],
    ids=range(8),
)
def test_bad_files_are_named(name, content, message, tmp_path):
    with pytest.raises(PocketError, match=message):
        read_documents(written(tmp_path, name, content))


def test_missing_truncated_and_oversized_files(tmp_path, monkeypatch):
    with pytest.raises(PocketError, match=r"cannot read .*absent.txt"):
        read_documents(tmp_path / "absent.txt")
    path = written(tmp_path, "a.gz", b"a" * 5000)
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(PocketError, match="the limit"):
        read_documents(path)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(PocketError, match="not a whole gzip"):
        read_documents(path)


@given(
    sizes=st.lists(st.sampled_from([1, 20, 300, 9000]), min_size=1, max_size=30).filter(lambda s: sum(s) > 30)
)
def test_a_split_puts_each_character_on_exactly_one_side(sizes):
    documents = [prose(size, seed) for seed, size in enumerate(sizes)]
    train, valid = hold_out(documents, 0.1)
    assert Counter("".join(train + valid)) == Counter("".join(documents))
    assert 0.03 < len("".join(valid)) / len("".join(documents)) < 0.17
    assert all(train + valid)


def test_short_documents_are_held_out_whole():
    documents = [f"{index} {prose(20, index)}" for index in range(2000)]
    train, valid = hold_out(documents)
    assert sorted(train + valid) == sorted(documents)


def test_an_epoch_visits_every_token_once_and_the_next_in_another_order():
    windows = Windows(np.append(np.arange(120), 0), seed=0)
    first, second = (windows.rows(seen, 15, 8) for seen in (0, 120))
    assert sorted(first[:, 1:].ravel()) == sorted(second[:, 1:].ravel()) == list(range(120))
    assert ((first[:, :-1] + 1) % 120 == first[:, 1:]).all()
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    "content", [b'{"text": "a"}\n{"text": "b"}', b'[\n {"text": "a"},\n {"text": "b"}\n]']
)
def test_a_json_file_of_records_is_not_read_as_syntax(content, tmp_path):
    path = written(tmp_path, "rows.json", content)
    assert read_documents(path) == ["a", "b"]
    assert read_documents(path, text_field="other") == [content.decode()]
