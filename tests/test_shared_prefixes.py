"""Prompt and completion records, and continuations of one context."""

import json

import numpy as np
import pytest
import torch
from conftest import WORDS, prose, random_model, saved
from hypothesis import given
from hypothesis import strategies as st

import pocketlm
from pocketlm.config import mixers
from pocketlm.config.training import RunConfig, TrainingConfig
from pocketlm.data.documents import read_documents
from pocketlm.data.records import completion_of
from pocketlm.data.split import hold_out, sample
from pocketlm.kernels.merging import cheapest_rows, merged, padded_matrix, side_by_side
from pocketlm.nn.engine import TorchEngine
from pocketlm.training.completions import Completions
from pocketlm.training.loop import Position

CPU = torch.device("cpu")
sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=14).map(
    sorted
)


@given(sequences, st.sampled_from([12, 20, 200]))
def test_a_merged_token_sees_its_own_prefix_and_nothing_else(inputs, capacity):
    tokens, layout, slots = merged(padded_matrix(inputs), capacity, CPU)
    time = tokens.shape[1]
    sees = layout.sees(torch.arange(time)[None])
    for sequence, places in zip(inputs, slots, strict=True):
        for length, (row, at) in enumerate(
            (divmod(int(place), time) for place in places[: len(sequence)]), 1
        ):
            assert tokens[row][sees[row, at]].tolist() == sequence[:length]
            assert layout.depth[row, at] == length - 1
            assert max(layout.parent[row, at], -1) == (places[length - 2] % time if length > 1 else -1)
    if capacity == 200:
        assert layout.last + 1 == len({tuple(s[: n + 1]) for s in inputs for n in range(len(s))})


def test_merging_happens_only_where_it_pays():
    random = np.random.default_rng(0)

    def rows(shared, own, count=16):
        inputs = [np.concatenate([np.zeros(shared, int), random.integers(1, 999, own)]) for _ in range(count)]
        return cheapest_rows(inputs, 1000, CPU)

    assert rows(1, 479).layout.is_plain
    assert rows(450, 30).tokens.shape == (1, 944)
    assert (
        rows(100, 300, 64).tokens.shape[1] < 2000
    )  # one long row would cost more in attention than it saves


def test_a_batch_has_the_same_loss_and_gradients_merged_or_not(monkeypatch):
    model, random = random_model(mixer="conv,attention").double(), np.random.default_rng(0)
    windows = [
        (np.concatenate([np.arange(40 + n % 2), random.integers(3, size=n + 2)]), n + 1) for n in range(8)
    ]
    run, results = RunConfig(model=model.config, training=TrainingConfig(token_dropout=0.2)), []
    for _ in range(2):
        (loss,) = (objective := Completions(windows, run, CPU)).losses(model, Position(), 0)
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
        assert objective.step_tokens == sum(len(window) - 1 for window, _ in windows)
        monkeypatch.setattr(
            Completions, "_laid_out", lambda _, inputs: side_by_side(padded_matrix(inputs), CPU)
        )
    torch.testing.assert_close(*results, atol=1e-10, rtol=1e-10)


def test_a_plugin_that_knows_nothing_of_branches_still_gets_right_answers(monkeypatch):
    class RunningSum(torch.nn.Module):
        def __init__(self, width):
            super().__init__()

        def forward(self, x, state=None, layout=None):
            return x.cumsum(1), None

    monkeypatch.setattr(mixers, "_registry", dict(mixers._registry))
    pocketlm.register_mixer("running", RunningSum)
    engine = TorchEngine(random_model(mixer="running"))
    windows = [np.array([*range(60), n, 7, n]) for n in range(4)]
    torch.testing.assert_close(
        engine.score(windows, [3] * 4), [engine.score([w], [3])[0] for w in windows], atol=1e-4, rtol=0
    )


def test_continuations_score_as_the_whole_text_less_its_context(tmp_path):
    model, context = pocketlm.load(saved(random_model(), tmp_path)), "The sea is "
    choices = ["blue", "blue too", "", "é", "blue"]
    expected = [model.score(context + choice) - model.score(context) for choice in choices]
    assert model.score_continuations(context, choices) == pytest.approx(expected, abs=1e-3)
    assert model.score_continuations("", ["x" * 200]) == pytest.approx([model.score("x" * 200)])


def write_records(path, pairs, keys=("prompt", "completion")):
    path.write_text("".join(json.dumps(dict(zip(keys, pair, strict=True))) + "\n" for pair in pairs))
    return path


def test_records_are_read_split_and_sampled_whole(tmp_path):
    path = write_records(
        tmp_path / "a.jsonl",
        [(f"q{n} ", f"a{n}") for n in range(50)] + [("q", None)],
        ("Prompt", "COMPLETION"),
    )
    records = read_documents(path)
    train, valid = hold_out(records, 0.2)
    assert (len(train), len(valid), sorted(train + valid)) == (40, 10, sorted(records))
    assert all(
        record == f"q{completion_of(record)[1:]} {completion_of(record)}" for record in sample(train, 100)
    )
    (tmp_path / "b.txt").write_text("plain")
    with pytest.raises(pocketlm.PocketError, match="mixes plain text with prompt"):
        read_documents(tmp_path)


@pytest.mark.parametrize("fine_tuning", [False, True])
def test_training_learns_the_completions(tmp_path, float_model, fine_tuning):
    preamble = prose(40)
    path = write_records(
        tmp_path / "r.jsonl", [(f"{preamble} {word} =", f" {word[::-1]}!") for word in WORDS[:6]] * 20
    )
    options = {"init": float_model, "set": {"learning_rate": 0.02}} if fine_tuning else {"set": {"width": 32}}
    result = pocketlm.train(path, tmp_path / "model", steps=200, device="cpu", **options)
    model = pocketlm.load(tmp_path / "model")
    assert model.config.context > len(model.tokenizer.encode(preamble))
    assert model.generate(f"{preamble} quiet =", temperature=0) == " teiuq!"
    assert result["bits_per_byte"] < 0.2
    assert pocketlm.eval(tmp_path / "model", path)["bytes"] == 20 * sum(len(word) + 2 for word in WORDS[:6])
