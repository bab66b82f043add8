import itertools
import json
import logging
import math
import os
import signal
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np
import pytest
import torch
from conftest import TINY, prose

import pocketlm
from pocketlm import DivergedError, PocketError
from pocketlm.formats.reader import read_model
from pocketlm.nn.devices import why_unavailable
from pocketlm.training import loop
from pocketlm.training.next_token import NextToken
from pocketlm.training.optimizer import orthogonalise
from pocketlm.training.session import Session


def train(data, out, steps=30, device="cpu", **options):
    return pocketlm.train(
        data, out, steps=steps, device=device, **options | {"set": TINY | options.get("set", {})}
    )


def weights(folder):
    return np.concatenate([value.ravel() for _, value in sorted(read_model(folder).tensors.items())])


def record(folder):
    return json.loads((folder / "run.json").read_text())


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def at_step(monkeypatch, step, act):
    """Pass the loss of one step through `act`."""
    original = NextToken.losses

    def losses(self, model, position, progress):
        (value,) = original(self, model, position, progress)
        yield act(value) if position.steps == step else value

    monkeypatch.setattr(NextToken, "losses", losses)


def press_ctrl_c(loss):
    os.kill(os.getpid(), signal.SIGINT)
    return loss


@pytest.mark.parametrize(
    "settings",
    [{}, {"ternary": True}, {"optimizer": "adamw"}, {"kernels": "portable"}, {"precision": "float32"}],
    ids=str,
)
def test_training_learns_the_text(settings, corpus, tmp_path):
    result = train(corpus, tmp_path, 200, set=settings)
    # The text has log2(3) bits a word, about 0.3 a byte; a model that ignores context needs 0.8.
    assert 0.25 < result["bits_per_byte"] < 0.6
    assert result["steps"] == 200
    assert ("numba" in result["backend"]) == ("kernels" not in settings)
    losses = [row["loss"] for row in logged(tmp_path) if "loss" in row]
    assert losses[-1] < losses[0] / 2


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("ternary", [False, True])
def test_a_gpu_trains_a_model_that_the_cpu_scores_alike(device, ternary, corpus, tmp_path):
    if reason := why_unavailable(device):
        pytest.skip(reason)
    assert train(corpus, tmp_path, 200, device, ternary=ternary)["bits_per_byte"] < 0.6
    on_gpu, on_cpu = (pocketlm.load(tmp_path, device=name) for name in (device, "cpu"))
    assert on_gpu.score(prose(300)) == pytest.approx(on_cpu.score(prose(300)), rel=5e-3)
    assert on_gpu.generate("the", max_tokens=50, ignore_eos=True)


@pytest.mark.parametrize("shape", [(2, 64, 256), (2, 192, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalising_flattens_the_singular_values(shape, dtype):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    for spectrum in (torch.linspace(0.2, 1, 64), torch.eye(64)[0]):
        result = orthogonalise(((u * spectrum) @ v).to(dtype)).float()
        assert (u.mT @ result @ v.mT).diagonal(dim1=1, dim2=2)[:, spectrum > 0].min() > 0.8
        assert torch.linalg.matrix_norm(result, 2).max() < 1.3


@pytest.mark.parametrize("stop", [3, 100], ids=["first epoch", "later epoch"])
def test_ctrl_c_saves_and_resuming_matches_an_unbroken_run_bit_for_bit(stop, corpus, tmp_path, monkeypatch):
    options = {"steps": 170, "set": {"dropout": 0.1, "token_dropout": 0.1, "keep_best": True}}
    unbroken = train(corpus, tmp_path / "unbroken", **options)
    assert unbroken["epochs"] * 100 / 170 > 1
    with monkeypatch.context() as patch:
        at_step(patch, stop, press_ctrl_c)
        with pytest.raises(KeyboardInterrupt, match=f"Saved step {stop + 1}"):
            train(corpus, tmp_path / "broken", **options)
    assert record(tmp_path / "broken")["status"] == "interrupted"
    assert pocketlm.load(tmp_path / "broken").score("the") < 0
    resumed = pocketlm.train(corpus, tmp_path / "broken", resume=True, device="cpu")
    assert np.array_equal(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"))
    assert resumed["bits_per_byte"] == unbroken["bits_per_byte"]


@pytest.mark.parametrize("failing", ["checkpoint.safetensors", "model.safetensors", "evaluation"])
def test_a_crash_while_saving_or_evaluating_loses_nothing(failing, corpus, tmp_path, monkeypatch):
    train(corpus, tmp_path / "unbroken")
    replace, seen = Path.replace, []

    def crash(*_):
        raise SystemExit

    def replace_until_the_crash(source, target):
        seen.append(target.name)
        return crash() if seen.count(failing) == 9 else replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_the_crash)
        patch.setattr(Session, "_validate", crash)
        with pytest.raises(SystemExit):
            train(corpus, tmp_path / "broken", set={"checkpoint_seconds": 1e-9})
    assert pocketlm.load(tmp_path / "broken").score("the") < 0
    train(corpus, tmp_path / "broken", resume=True)
    assert np.array_equal(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"))
    assert [row["step"] for row in logged(tmp_path / "broken") if "loss" in row] == list(range(1, 31))


def test_nan_stops_at_once_and_keeps_the_last_good_checkpoint(corpus, tmp_path, monkeypatch):
    at_step(monkeypatch, 7, lambda loss: loss * math.nan)
    with pytest.raises(DivergedError, match="nan at step 8"):
        train(corpus, tmp_path, set={"checkpoint_seconds": 1e-9})
    assert record(tmp_path)["status"] == "diverged"
    assert np.isfinite(weights(tmp_path)).all()
    monkeypatch.undo()
    assert train(corpus, tmp_path, resume=True)["steps"] == 30


def test_resuming_takes_a_new_budget_but_no_other_change(corpus, tmp_path):
    options = {"set": {"vocab_size": 5000}}  # more than the text can fill
    train(corpus, tmp_path / "run", 5, **options)
    assert train(corpus, tmp_path / "run", 9, resume=True, **options)["steps"] == 9
    with pytest.raises(PocketError, match="learning_rate"):
        train(corpus, tmp_path / "run", resume=True, set={"vocab_size": 5000, "learning_rate": 1})
    (tmp_path / "other.txt").write_text(prose(6000, seed=1), encoding="utf-8")
    with pytest.raises(PocketError, match="the text differs"):
        train(tmp_path / "other.txt", tmp_path / "run", resume=True, **options)


def test_a_model_is_never_overwritten_unasked_or_for_a_run_that_cannot_start(corpus, tmp_path):
    train(corpus, tmp_path, 2)
    (tmp_path / "notes.txt").write_text("mine")
    before = weights(tmp_path)
    with pytest.raises(PocketError, match="--overwrite"):
        train(corpus, tmp_path)
    with pytest.raises(PocketError, match="absent"):
        train(tmp_path / "absent", tmp_path, overwrite=True)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(PocketError, match="another run"):
        train(corpus, tmp_path, overwrite=True)
    assert np.array_equal(weights(tmp_path), before)
    train(corpus, tmp_path, 2, overwrite=True, seed=1)
    assert not np.array_equal(weights(tmp_path), before)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("origin", ["float_model", "packed_model"])
def test_init_starts_from_a_model_and_keeps_its_shape(origin, corpus, tmp_path, request):
    init = request.getfixturevalue(origin)
    result = pocketlm.train(corpus, tmp_path / "tuned", init=init, steps=3, context=64, valid=corpus)
    assert result["bits_per_byte"] < 1.2 * pocketlm.eval(init, corpus)["bits_per_byte"]
    with pytest.raises(PocketError, match="width"):
        pocketlm.train(corpus, tmp_path / "wider", init=init, steps=3, set={"width": 64})


def test_the_tokenizer_never_sees_validation_text(tmp_path):
    (tmp_path / "text").write_text(prose(3000) + "ж" * 200, encoding="utf-8")
    train(tmp_path / "text", tmp_path / "model", 1, tokenizer="char")
    tokenizer = read_model(tmp_path / "model").tokenizer
    assert (len(tokenizer.encode("雨")), len(tokenizer.encode("ж"))) == (1, 2)


def test_text_shorter_than_the_context_shortens_it_and_says_so(tmp_path, caplog):
    (tmp_path / "text").write_text("abcdefghi " * 10)
    train(tmp_path / "text", tmp_path / "model", 2, context=500, tokenizer="byte")
    assert read_model(tmp_path / "model").config.context < 100
    assert any(entry.levelno == logging.WARNING and "500" in entry.message for entry in caplog.records)
    (tmp_path / "text").write_text("too short")
    with pytest.raises(PocketError, match=r"9 characters.*needs 64"):
        train(tmp_path / "text", tmp_path / "other")


def test_a_run_that_cannot_fit_in_memory_is_refused(corpus, tmp_path):
    with pytest.raises(PocketError, match="GiB of memory"):
        train(corpus, tmp_path, set={"width": 65536, "layers": 200})


def test_the_best_weights_are_kept_when_a_text_is_overfitted(tmp_path):
    (tmp_path / "text").write_text(prose(150), encoding="utf-8")
    bare = {"dropout": 0, "token_dropout": 0, "weight_decay": 0, "embedding_decay": 0}
    last, best = (
        train(tmp_path / "text", tmp_path / str(keep), 300, set=bare | {"keep_best": keep})
        for keep in (False, True)
    )
    assert best["kept_step"] < last["kept_step"] == 300
    assert best["bits_per_byte"] < last["bits_per_byte"]
    assert not np.array_equal(weights(tmp_path / "True"), weights(tmp_path / "False"))


def test_a_model_trained_under_torch_compile_loads_without_it(corpus, tmp_path, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model: compile(model, backend="eager")
    )  # needs no C++ compiler
    result = train(corpus, tmp_path, 3, set={"compile": True}, valid=corpus)
    assert "torch.compile" in result["backend"]
    assert pocketlm.eval(tmp_path, corpus)["bits_per_byte"] == pytest.approx(
        result["bits_per_byte"], rel=1e-4
    )


def test_a_time_budget_bounds_the_time_in_steps(corpus, tmp_path, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(
        loop, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 8, process_time=float)
    )
    result = pocketlm.train(corpus, tmp_path, time=5, set=TINY, threads=1)
    assert 4.5 < result["train_seconds"] == result["steps"] / 8 <= 5


def test_a_small_text_ends_a_long_time_budget_early(tmp_path):
    (tmp_path / "text").write_text(prose(200), encoding="utf-8")
    assert pocketlm.train(tmp_path / "text", tmp_path / "model", time=10**6)["epochs"] == pytest.approx(
        30, abs=1
    )


def test_the_data_folder_can_hold_the_model(corpus, tmp_path):
    (tmp_path / "text").write_bytes(corpus.read_bytes())
    train(tmp_path, tmp_path, 2)
    assert train(tmp_path, tmp_path, 4, resume=True)["steps"] == 4


@pytest.mark.parametrize("mixer", ["gamma", "dplr", "selective", "delta", "linear"])
def test_a_recurrent_mixer_trains_in_ternary_and_survives_packing(mixer, corpus, tmp_path):
    trained = train(corpus, tmp_path / "model", 150, mixer=mixer, ternary=True, valid=corpus)["bits_per_byte"]
    pocketlm.export(tmp_path / "model", tmp_path / "file")
    assert trained < 0.7
    assert pocketlm.eval(tmp_path / "file", corpus)["bits_per_byte"] == pytest.approx(trained, rel=5e-3)


def test_a_resumed_run_holds_no_copy_of_its_checkpoint(corpus, tmp_path, monkeypatch):
    held, options = [], {"set": {"width": 256}}
    train(corpus, tmp_path / "resumed", 1, **options)
    at_step(monkeypatch, 2, lambda loss: held.append(tracemalloc.get_traced_memory()[0]) or loss)
    for name in ("fresh", "resumed"):
        tracemalloc.start()
        train(corpus, tmp_path / name, 3, resume=name == "resumed", **options)
        tracemalloc.stop()
    assert held[1] < held[0] + (tmp_path / "fresh" / "model.safetensors").stat().st_size / 4
