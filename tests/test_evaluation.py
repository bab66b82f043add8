import json
import math

import numpy as np
import pytest
import torch
from conftest import random_model, saved

import pocketlm
from pocketlm.evaluation.rolling import rolling_windows
from pocketlm.nn.engine import TorchEngine


def test_windows_are_those_of_lm_evaluation_harness():
    windows = [(window.tolist(), count) for window, count in rolling_windows([99], np.arange(10), 4)]
    assert windows == [([99, 0, 1, 2, 3], 4), ([3, 4, 5, 6, 7], 4), ([5, 6, 7, 8, 9], 2)]


def test_metrics_equal_a_sum_made_one_token_at_a_time(tmp_path):
    model, documents = random_model(context=8), ["naïve 語 and a few more words", "x"]
    nats, hits = 0.0, 0
    for document in documents:
        stream = [256, *document.encode()]
        for index in range(len(stream) - 1):
            window_stop = min(index // 8 * 8 + 8, len(stream) - 1)
            logits = model(torch.tensor([stream[max(0, window_stop - 8) : index + 1]]))[0][0, -1]
            nats -= logits.log_softmax(0)[stream[index + 1]].item()
            hits += logits.argmax().item() == stream[index + 1]
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    result = pocketlm.eval(saved(model, tmp_path / "model"), data)
    assert result["bytes"] == 32
    assert result["bits_per_byte"] == pytest.approx(nats / 32 / math.log(2), rel=1e-5)
    assert result["byte_perplexity"] == pytest.approx(math.exp(nats / 32), rel=1e-4)
    assert result["accuracy"] == hits / 32
    assert sum(map(pocketlm.load(tmp_path / "model").score, documents)) == pytest.approx(-nats, rel=1e-5)


def test_bits_are_divided_by_bytes_and_loss_by_tokens(float_model, corpus):
    result = pocketlm.eval(float_model, corpus)
    assert result["tokens"] < result["bytes"] == corpus.stat().st_size
    assert result["loss"] * result["tokens"] == pytest.approx(
        result["bits_per_byte"] * math.log(2) * result["bytes"]
    )
    assert 0.4 < result["accuracy"] < 1


def test_a_score_does_not_depend_on_the_batch():
    engine, windows = TorchEngine(random_model()), [np.arange(5), np.arange(60), np.arange(2)]
    torch.testing.assert_close(
        engine.score(windows), [engine.score([window])[0] for window in windows], atol=1e-5, rtol=1e-5
    )


def test_the_empty_text_is_certain(float_model):
    assert pocketlm.load(float_model).score("") == 0


def test_a_model_that_ties_everything_is_not_always_right(tmp_path):
    model = random_model()
    model.norm.weight.data.zero_()
    assert pocketlm.load(saved(model, tmp_path)).likelihood(["abc\0"]).hits == 1


def test_threads_that_share_out_windows_change_no_score(float_model):
    rng = np.random.default_rng(0)
    windows = [rng.integers(300, size=rng.integers(2, 34)) for _ in range(400)]
    one, two = (pocketlm.load(float_model, threads=threads).engine.score(windows) for threads in (1, 2))
    np.testing.assert_equal(one, two)
