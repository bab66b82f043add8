"""Collections, their measures, and our own stages."""

import json
import math
import random

import numpy as np
import pytest
import torch
from encoders import write_lines

import pocketlm
from pocketlm.formats.reader import read_model
from pocketlm.nn.weights import backbone_of
from pocketlm.retrieval.collections import read_collection
from pocketlm.retrieval.metrics import answer_scores, ranking_scores
from pocketlm.retrieval.own import single
from pocketlm.retrieval.stages import Embedder, Reranker, open_stage

SMALL = {"width": 32, "context": 32, "tokenizer": "byte"}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """A question has its passage's letters in another order."""
    rng = random.Random(0)
    triples = [rng.sample("bcdefghjklmnpqruvwxz", 3) for _ in range(400)]
    records = [{"question": " ".join(t[::-1]), "passage": " ".join(t), "answer": "yes"} for t in triples]
    return write_lines(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", records)


def test_measures():
    ideal = 2 + 1 / math.log2(3) + 1 / 2
    assert ranking_scores(["x", "b", "a"], {"a": 2, "b": 1, "c": 1}) == pytest.approx(
        {"recall_at_1": 0, "recall_at_5": 2 / 3, "mrr": 0.5, "ndcg_at_10": (1 / math.log2(3) + 1) / ideal}
    )
    assert answer_scores("The Red fox!", ["dog", "red fox"]) == {"exact_match": 1, "f1": 1}
    assert answer_scores("red fox den", ["a fox"]) == {"exact_match": 0, "f1": 0.5}


def test_squad_and_beir_layouts_agree(tmp_path):
    texts, asked = ["Owls hunt mice.", "Foxes dig dens.", "Bees make honey."], ["Who digs?", "Who swims?"]
    questions = [{"question": text, "answers": [{"text": "Foxes dig"}]} for text in asked]
    paragraphs = [{"context": text, "qas": questions * ("Fox" in text)} for text in texts]
    (tmp_path / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    write_lines(tmp_path / "corpus.jsonl", [{"_id": f"d{n}", "text": text} for n, text in enumerate(texts)])
    write_lines(
        tmp_path / "queries.jsonl", [{"_id": n, "text": text} for n, text in enumerate([*asked, "x"])]
    )
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n0\td1\t1\n0\td2\t0\n\n1\td1\t1\n")
    squad = pocketlm.eval_search(tmp_path / "squad.json", keywords_only=True, answers=True)
    for result in (squad, pocketlm.eval_search(tmp_path, keywords_only=True)):
        assert [result[key] for key in ("passages", "questions", "recall_at_1", "mrr")] == [3, 2, 0.5, 0.5]
    assert (squad["answered"], squad["exact_match"], squad["f1"]) == (0.5, 0, pytest.approx(0.4))
    (tmp_path / "squad.json").write_text('{"data": 1}')
    with pytest.raises(pocketlm.PocketError, match="known layout"):
        pocketlm.eval_search(tmp_path / "squad.json")


def test_held_out_passages_are_not_trained_on(pairs):
    train, held = read_collection(pairs, "train").split(0.1)
    assert not {p.text for p in train.passages.values()} & {p.text for p in held.passages.values()}
    assert all(q.relevant.keys() <= part.passages.keys() for part in (train, held) for q in part.questions)


def test_a_ternary_embedder_learns_and_runs_packed(pairs, tmp_path):
    result = pocketlm.train_stage(
        "embedder", pairs, tmp_path / "m", steps=80, spheres=8, ternary=True, set=SMALL
    )
    assert result["held_out_passages"] > 30 and result["recall_at_1"] > 0.5
    pocketlm.export(tmp_path / "m", tmp_path / "m.pocket")
    stored = read_model(tmp_path / "m")
    with torch.no_grad():
        tokens = torch.tensor(single(stored.tokenizer, b"b c d"))[None]
        expected = backbone_of(stored)(tokens)[0].numpy()
    np.testing.assert_allclose(np.linalg.norm(expected.reshape(8, 4), axis=1), 8**-0.5, rtol=1e-5)
    for name in ("m", "m.pocket"):
        np.testing.assert_allclose(
            open_stage(Embedder, str(tmp_path / name), 1).embed(["b c d"]), expected, atol=0.02
        )
    with pytest.raises(pocketlm.PocketError, match="no reranker"):
        open_stage(Reranker, str(tmp_path / "m"), 1)


def test_a_reranker_starts_from_a_language_model(pairs, float_model, tmp_path):
    pocketlm.train_stage("reranker", pairs, tmp_path, init=float_model, steps=1, set={"learning_rate": 1e-9})
    before, after = read_model(float_model).tensors, read_model(tmp_path).tensors
    assert after.keys() - before.keys() == {"head.weight", "head.bias"}
    assert all(np.allclose(after[name], before[name], atol=1e-6) for name in before)


def test_a_reranker_learns_what_keywords_cannot_tell(tmp_path):
    records = [{"question": f"w{n % 9} {n}x?", "passage": f"w{n % 9} {n} right"} for n in range(90)]
    records += [{"question": f"w{n % 9} {n}y!", "passage": f"w{n % 9} {n} wrong"} for n in range(90)]
    pocketlm.train_stage(
        "reranker", write_lines(tmp_path / "a.jsonl", records), tmp_path / "m", steps=300, set=SMALL
    )
    logits = open_stage(Reranker, str(tmp_path / "m"), 1).logits
    assert logits("w1 5x?", ["w1 5 right", "w1 5 wrong"]).argmax() == 0
    assert logits("w1 5y!", ["w1 5 right", "w1 5 wrong"]).argmax() == 1


def test_a_reader_answers(pairs, tmp_path):
    pocketlm.train_stage("reader", pairs, tmp_path / "m", steps=60, set=SMALL | {"context": 48, "layers": 2})
    pocketlm.index(pairs, tmp_path / "i", keywords_only=True, text_field="passage", reader=tmp_path / "m")
    assert pocketlm.ask(tmp_path / "i", "b c d")["answer"] == "yes"
