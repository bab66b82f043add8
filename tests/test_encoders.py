"""Pretrained stages against Transformers."""

import json

import numpy as np
import pytest
from encoders import saved_encoder
from hypothesis import given
from hypothesis import strategies as st

from pocketlm import PocketError
from pocketlm.retrieval.stages import Embedder, Reader, Reranker, open_stage, spans, unit

FAMILIES = ["bert", "distilbert", "xlm-roberta", "mpnet"]
TEXTS = ["a", "the red fox, 42", "where does the old dog sleep at night and why?"]


@pytest.mark.parametrize("family", FAMILIES)
def test_embedders(family, tmp_path):
    run = saved_encoder(tmp_path, family)
    expected = unit(np.array([run(text)[0].last_hidden_state[0].mean(0) for text in TEXTS]))
    exact, rounded = (open_stage(Embedder, str(tmp_path), 2, quantised) for quantised in (False, True))
    np.testing.assert_allclose(exact.embed(TEXTS), expected, atol=1e-5)
    assert 1e-5 < np.abs(rounded.embed(TEXTS) - expected).max() < 0.03


@pytest.mark.parametrize("family", FAMILIES)
def test_rerankers(family, tmp_path):
    run = saved_encoder(tmp_path, family, "AutoModelForSequenceClassification", num_labels=1)
    expected = [float(run("a fox?", text)[0].logits) for text in TEXTS]
    found = open_stage(Reranker, str(tmp_path), 2, False).logits("a fox?", TEXTS)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_reader_quotes_the_best_span(tmp_path):
    run, passage = saved_encoder(tmp_path, head="AutoModelForQuestionAnswering"), "a b c d e f g h i j k"
    output, encoded = run("who?", passage)
    inside = [at for at, owner in enumerate(encoded.sequence_ids) if owner == 1]
    score, first, last = max(
        (float(output.start_logits[0, i] + output.end_logits[0, j]), i, j)
        for i in inside
        for j in inside
        if i <= j
    )
    answer = open_stage(Reader, str(tmp_path), 1, False).read("who?", passage)
    start, stop = encoded.offsets[first][0], encoded.offsets[last][1]
    assert answer == (passage[start:stop], pytest.approx(score, abs=1e-4), start)


def test_first_token_pooling_and_prompts(tmp_path):
    run = saved_encoder(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "q "}}))
    found = open_stage(Embedder, str(tmp_path), 1, False).embed(TEXTS, queries=True)
    expected = unit(np.array([run(f"q {text}")[0].last_hidden_state[0, 0] for text in TEXTS]))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_vector_depends_on_all_of_its_text_and_on_no_other(tmp_path):
    saved_encoder(tmp_path)
    embed, long = open_stage(Embedder, str(tmp_path), 2).embed, "some words " * 90
    together = embed([*TEXTS, long + "fox", long + "dog"])
    assert np.array_equal(together[1], embed(TEXTS[1:2])[0])
    assert not np.array_equal(together[-1], together[-2])


@given(st.integers(0, 2000), st.integers(5, 300))
def test_windows_cover_a_text(length, room):
    windows = [range(length)[span] for span in spans(length, room, room // 5)]
    assert {at for window in windows for at in window} == set(range(length))
    assert max(map(len, windows)) <= room


def test_models_that_cannot_serve_are_refused(tmp_path):
    saved_encoder(tmp_path / "plain")
    saved_encoder(tmp_path / "relu", hidden_act="relu")
    for kind, name, message in [
        (Reranker, "plain", "no reranker"),
        (Reader, "plain", "no reader"),
        (Embedder, "relu", "hidden_act"),
    ]:
        with pytest.raises(PocketError, match=message):
            open_stage(kind, str(tmp_path / name), 1)
