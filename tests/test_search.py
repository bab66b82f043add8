import json
import math
import shutil
import sqlite3
import subprocess
import sys
from contextlib import suppress

import pytest
from encoders import saved_encoder, write_lines
from test_sources import write_pdf

import pocketlm
from pocketlm import PocketError
from pocketlm.retrieval import indexing, pipeline, pretrained

NOTES = {
    "boats.md": "# Boats\n\nThe ferry leaves the harbour at seven. Tickets cost twelve euros.",
    "garden.txt": "Tomatoes need watering every morning, and the roses are pruned in March.",
    "sub/car.html": "<p>The mechanic replaced the brake pads of the car in October.</p>",
}
FOREIGN = {
    "猫": "我的猫每天下午都在窗台上睡觉，晚上才出来吃饭。",
    "東京タワー": "週末に東京タワーへ行って、景色を見ました。",
    "ทะเล": "วันนี้เราไปเที่ยวทะเลกับครอบครัวและกินอาหารเย็นด้วยกัน",
    "КНИГА": "В городской библиотеке хранятся старые книги, которые давно никто не читал.",
    "haus": "Die alten Häuser am Fluss wurden im letzten Jahr gründlich renoviert und verkauft.",
    "ecole": "Les enfants vont à l'école tous les matins avec leur grand-mère.",
    "किताब": "मैंने कल बाज़ार से एक नई किताब खरीदी और उसे रात भर पढ़ा।",
    "도서관": "나는 어제 도서관에서 친구와 함께 공부를 했습니다.",
}


@pytest.fixture
def notes(tmp_path):
    for name, text in NOTES.items():
        (path := tmp_path / "notes" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "notes"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    saved_encoder(folder / "embedder")
    saved_encoder(folder / "reranker", head="AutoModelForSequenceClassification", num_labels=1)
    return {"embedder": folder / "embedder", "reranker": folder / "reranker", "reader": "none"}


def indexed(tmp_path, texts, **options):
    records = write_lines(tmp_path / "a.jsonl", [{"id": name, "text": text} for name, text in texts.items()])
    pocketlm.index(records, tmp_path / "index", **options or {"keywords_only": True})
    return pocketlm.Index(tmp_path / "index")


def ids(result):
    return [hit["id"] for hit in result["hits"]]


def ranked(folder, query):
    return sorted(
        (hit["id"], round(hit["score"], 2)) for hit in pocketlm.search(folder, query, top=99)["hits"]
    )


def test_scores_are_bm25(tmp_path):
    index = indexed(tmp_path, {"a": "fox fox dog", "b": "fox", "c": "dog cat cat cat", "d": "owl"})

    def term(count, length, holders):
        return math.log(1 + (4.5 - holders) / (holders + 0.5)) * count / (count + 0.9 * (0.25 + length / 3))

    expected = {"c": term(3, 4, 1), "a": term(2, 3, 2), "b": term(1, 1, 2)}
    found = {hit["id"]: hit["score"] for hit in index.search("Foxes, cats")["hits"]}
    assert found == pytest.approx({name: score / expected["c"] for name, score in expected.items()}, rel=1e-5)


def test_any_language_is_searched_and_english_models_stay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "hub_folder", lambda name: pytest.fail(f"{name} was opened"))
    index = indexed(tmp_path, FOREIGN, threads=1)
    for query in FOREIGN:
        assert ids(index.search(query)) == [query]
    assert index.ask("猫在哪里睡觉？")["answer"] == FOREIGN["猫"]


def test_unknown_words_empty_documents_and_ties(tmp_path, models):
    texts = {"a": "the red fox", "empty": " ", "other": "an old dog", "b": "the red fox", "marks": "?!"}
    index = indexed(tmp_path, texts, **models)
    scores = {hit["id"]: hit["score"] for hit in index.search("fox")["hits"]}
    assert scores["a"] == scores["b"] and list(scores.values()) == sorted(scores.values(), reverse=True)
    assert len(ids(index.search("zzz"))) == 4
    for query in ("zzz", "?!", '" OR 1; --'):
        assert ids(pocketlm.search(tmp_path / "index", query, keywords_only=True)) == []


def test_a_long_record_is_found_by_its_end_and_listed_once(tmp_path):
    index = indexed(tmp_path, {7: "Some words about nothing. " * 3000 + "A zebra.", 8: "Other words."})
    assert ids(index.search("zebra")) == [7]
    assert sorted(ids(index.search("words"))) == [7, 8]


def test_the_reranker_runs_only_where_there_is_doubt(tmp_path, models):
    index = indexed(tmp_path, {"a": "red fox", "b": "red dog", "c": "owl"}, **models | {"embedder": "none"})
    assert "reranker" not in index.search("owl")["milliseconds"]
    tied = index.search("red")
    logits = pretrained.PretrainedReranker(str(models["reranker"]), 1, True).logits(
        "red", ["red fox", "red dog"]
    )
    assert ids(tied) == (["a", "b"] if logits[0] > logits[1] else ["b", "a"])
    assert tied["hits"][0]["score"] > tied["hits"][1]["score"]


@pytest.mark.parametrize("vectors", ["int8", "e8"])
def test_indexing_again_handles_only_what_changed(notes, tmp_path, models, vectors):
    def counts():
        result = pocketlm.index(notes, tmp_path / "index")
        return [result[key] for key in ("added", "changed", "deleted", "unchanged", "embedded")]

    pocketlm.index(notes, tmp_path / "index", **models, set={"vectors": vectors})
    index = pocketlm.Index(tmp_path / "index")
    assert counts() == [0, 0, 0, 3, 0]
    (notes / "garden.txt").write_text("Potatoes are planted in April.")
    (notes / "boats.md").rename(notes / "ships.md")
    (notes / "sub/car.html").touch()
    assert counts() == [1, 1, 1, 1, 1]
    assert {hit["source"] for hit in index.search("ferry")["hits"]} == {
        str(notes / name) for name in ("ships.md", "garden.txt", "sub/car.html")
    }
    assert b"omatoes" not in (tmp_path / "index/index.sqlite").read_bytes()


def test_a_stop_at_any_commit_loses_nothing(notes, tmp_path, monkeypatch):
    write_lines(
        notes / "many.jsonl", [{"text": f"The ferry number {n} is late" + " again" * n} for n in range(40)]
    )
    pocketlm.index(notes, tmp_path / "whole", keywords_only=True)
    monkeypatch.setattr(indexing, "_CHUNKS_A_COMMIT", 2)
    add_postings, calls, sizes = indexing.keywords.add_postings, [], []

    def failing(*arguments):
        add_postings(*arguments)
        calls.append(1)
        if len(calls) % 3 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(indexing.keywords, "add_postings", failing)
    while not sizes or sizes[-1] < 43:
        with suppress(KeyboardInterrupt):
            pocketlm.index(notes, tmp_path / "stopped", keywords_only=True)
        sizes.append(len(pocketlm.Index(tmp_path / "stopped")))
    assert sizes == [*range(4, 43, 4), 43]
    assert ranked(tmp_path / "stopped", "ferry again") == ranked(tmp_path / "whole", "ferry again")


def test_hidden_files_are_passed_over_and_unreadable_ones_named(notes):
    for name in (".env", ".git/config", "CVS/Root"):
        (notes / name).parent.mkdir(exist_ok=True)
        (notes / name).write_text("secret")
    broken = {
        "a.pdf": b"%PDF-1.4",
        "b.bin": b"ELF\0\0\0\0\1",
        "c.txt": b"caf\xe9",
        "d.jsonl": b"{",
        "e.png": b"x",
    }
    for name, content in broken.items():
        (notes / name).write_bytes(content)
    write_pdf(notes / "good.pdf", ["Nothing here.", "A walrus."])
    for _ in range(2):  # the index lies in the folder that it indexes
        result = pocketlm.index(notes, notes / "index", keywords_only=True)
        assert [entry["path"] for entry in result["skipped"]] == [str(notes / name) for name in broken]
    assert ids(pocketlm.search(notes / "index", "secret")) == []
    assert pocketlm.search(notes / "index", "walrus")["hits"][0]["page"] == 2


def test_vectors_are_never_mixed_between_models(notes, tmp_path, models):
    copy, out = shutil.copytree(models["embedder"], tmp_path / "copy"), tmp_path / "index"
    pocketlm.index(notes, out, **models | {"embedder": copy})
    with pytest.raises(PocketError, match="--overwrite"):
        pocketlm.index(notes, out, embedder=models["embedder"])
    saved_encoder(copy, seed=1)
    with pytest.raises(PocketError, match="not the model"):
        pocketlm.search(out, "ferry")
    (tmp_path / "empty").mkdir()
    with pytest.raises(PocketError, match="no text"):
        pocketlm.index(tmp_path / "empty", out, overwrite=True)
    assert len(ids(pocketlm.search(out, "ferry", keywords_only=True))) == 1  # the old index is still there
    pocketlm.index(notes, out, **models, overwrite=True)
    assert len(ids(pocketlm.search(out, "ferry"))) == 3


@pytest.mark.parametrize("cell", ["header.record", "chunks.record", "entries.entry", "postings.postings"])
def test_damage_is_noticed(cell, notes, tmp_path):
    pocketlm.index(notes, tmp_path, keywords_only=True)
    table, column = cell.split(".")
    with sqlite3.connect(tmp_path / "index.sqlite") as connection:
        connection.execute(f"UPDATE {table} SET {column} = substr({column}, 2)")
    with pytest.raises(PocketError, match="damaged"):
        pocketlm.search(tmp_path, "ferry")


def test_bad_requests(notes, tmp_path):
    with pytest.raises(PocketError, match="no index"):
        pocketlm.search(tmp_path, "a")
    pocketlm.index(notes, tmp_path, keywords_only=True)
    long = "a" * (pipeline.MAX_QUERY + 1)
    for options in (
        {"query": " "},
        {"query": long},
        {"query": "a", "top": 0},
        {},
        {"query": "a", "reranker": "x"},
    ):
        with pytest.raises(PocketError):
            pocketlm.search(tmp_path, **options)


def test_the_command_line_needs_neither_pytorch_nor_a_compiler_for_keywords(notes, tmp_path):
    def run(*arguments):
        code = "import sys; sys.modules.update(torch=None, numba=None); from pocketlm.cli import main; main()"
        return subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=tmp_path, text=True)

    (notes / "escape.txt").write_text("A ferry \x1b[2J")
    run("index", notes, "--out", "i", "--keywords-only")
    write_lines(tmp_path / "q.jsonl", [{"text": "roses"}, {"text": "brakes", "id": 5}])
    rows = list(map(json.loads, run("search", "i", "--queries", "q.jsonl", "--top", "1").splitlines()))
    assert [row["hits"][0]["source"] for row in rows] == [
        str(notes / "garden.txt"),
        str(notes / "sub/car.html"),
    ]
    assert "boats.md, line 1" in (shown := run("search", "i", "ferry")) and "\x1b" not in shown
    assert run("ask", "i", "What do tickets cost?").startswith("Tickets cost twelve euros.\n")
    assert run("ask", "i", "Who painted the chapel?").startswith("Nothing relevant")


@pytest.mark.hub
def test_the_default_models(notes, tmp_path):
    (notes / "ru.txt").write_text(FOREIGN["КНИГА"], encoding="utf-8")
    assert pocketlm.index(notes, tmp_path)["embedded"] == 3
    index = pocketlm.Index(tmp_path)
    assert index.search("automobile repair")["hits"][0]["source"].endswith("car.html")
    assert [hit["text"] for hit in index.search("книга")["hits"]] == [FOREIGN["КНИГА"]]
    assert index.ask("How much is a ferry ticket?")["answer"] == "twelve euros"
    assert index.ask("Who painted the Sistine Chapel?")["answer"] is None


def test_reading_options_reach_only_the_files_that_need_them(tmp_path):
    (notes := tmp_path / "notes").mkdir()
    (notes / "new.txt").write_text("Zürich has trams", encoding="utf-8")
    (notes / "old.txt").write_text("München has trams", encoding="cp1252")
    write_lines(notes / "a.jsonl", [{"text": "Bern has trams"}])
    write_lines(notes / "b.jsonl", [{"body": "Basel has trams"}])
    out = tmp_path / "index"
    assert len(pocketlm.index(notes, out, keywords_only=True)["skipped"]) == 2
    with pytest.raises(PocketError, match="unknown encoding"):
        pocketlm.index(notes, out, encoding="utf8x")
    pocketlm.index(notes, out, encoding="cp1252", text_field="body")
    (notes / "old.txt").write_text("Köln has trams", encoding="cp1252")
    assert not pocketlm.index(notes, out)["skipped"]
    towns = {hit["text"].split()[0] for hit in pocketlm.search(out, "trams")["hits"]}
    assert towns == {"Zürich", "Köln", "Bern", "Basel"}


def test_a_table_is_searched_by_row(tmp_path):
    (tmp_path / "staff.csv").write_text("Our staff;\nname;phone\nAda;555-1\nZelda;555-9\nBo;\n")
    pocketlm.index(tmp_path / "staff.csv", tmp_path / "index", keywords_only=True)
    best = pocketlm.search(tmp_path / "index", "Zelda's phone")["hits"][0]
    assert (best["text"], best["line"]) == ("name: Zelda; phone: 555-9", 4)
