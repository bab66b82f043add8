"""Accumulation, the chunked loss, several processes, and steps that never wait for the device."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, prose, random_model
from encoders import write_lines
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pocketlm
from pocketlm.formats.reader import read_model
from pocketlm.kernels import head_loss
from pocketlm.kernels.layout import Layout
from pocketlm.lab.memory import peak_bytes

EXACT = TINY | {"precision": "float32", "token_dropout": 0.1}
MIXERS = ["conv,attention", "gamma", "dplr", "selective", "delta", "linear", "h4"]


def assert_same_weights(first, second, tolerance=2e-4):
    ours, theirs = read_model(first).tensors, read_model(second).tensors
    assert max(np.abs(ours[name] - theirs[name]).max() for name in ours) <= tolerance


def torchrun(data, out, *arguments, restarts=0, **settings):
    launcher = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *launcher, f"--max-restarts={restarts}"]
    command += ["-m", "pocketlm", "train", data, "--out", out, "--device=cpu", "--json", *arguments]
    command += [f"--set={key}={value}" for key, value in (EXACT | settings).items()]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ | loopback
    )


def result_of(process):
    output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors.decode()[-3000:]
    return json.loads(output)  # one process prints, or this is no JSON


@pytest.fixture
def records(tmp_path):
    pairs = [{"prompt": prose(4, n), "completion": prose(1 + n % 7, -n)} for n in range(60)]
    return write_lines(tmp_path / "records.jsonl", pairs)


def test_accumulating_changes_no_weight(corpus, records, tmp_path):
    for data in (corpus, records):
        for parts in (1, 3):
            options = {"set": EXACT | {"accumulate": parts}, "device": "cpu", "overwrite": True}
            pocketlm.train(data, tmp_path / str(parts), steps=6, **options)
        assert_same_weights(tmp_path / "1", tmp_path / "3")


def test_two_processes_equal_one_with_the_doubled_batch(corpus, tmp_path):
    alone = pocketlm.train(corpus, tmp_path / "one", steps=8, set=EXACT | {"batch_size": 8}, device="cpu")
    shared = result_of(torchrun(corpus, tmp_path / "two", "--steps=8", accumulate=2))
    assert_same_weights(tmp_path / "one", tmp_path / "two")
    assert shared["epochs"] == alone["epochs"]
    logs = [(tmp_path / name / "metrics.jsonl").read_text().splitlines() for name in ("one", "two")]
    losses = [[json.loads(line).get("loss", 0) for line in log] for log in logs]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the processes in /proc")
def test_a_timed_run_goes_on_after_a_process_dies(corpus, tmp_path):
    process = torchrun(corpus, tmp_path, "--time=3", restarts=1, checkpoint_seconds=0.1, max_epochs=1e9)
    metrics = tmp_path / "metrics.jsonl"
    while not metrics.exists() or len(before := metrics.read_text().splitlines()) < 30:
        assert process.poll() is None, process.stderr.read().decode()
        time.sleep(0.01)
    children = Path(f"/proc/{process.pid}/task").glob("*/children")
    os.kill(max(int(pid) for path in children for pid in path.read_text().split()), signal.SIGKILL)
    result, after = result_of(process), metrics.read_text().splitlines()
    steps = [row["step"] for row in map(json.loads, after) if "loss" in row]
    assert after[0] == before[0] and steps == sorted(set(steps))
    assert result["steps"] > json.loads(before[-1])["step"]


@pytest.mark.parametrize("settings", [{}, {"tied": False, "bias": True}])
def test_the_chunked_loss_is_the_same_and_smaller(settings, monkeypatch):
    model = random_model(vocab_size=2000, **settings)
    hidden, targets = torch.randn(1000, 40, requires_grad=True), torch.randint(-1, 2000, (1000,))
    leaves, outcomes = [hidden, *(model.head or model.embedding).parameters()], []

    def run():
        loss = 0.5 * model.summed_loss(hidden, targets)
        outcomes.append([loss, *torch.autograd.grad(loss, leaves)])

    whole = peak_bytes(run)
    monkeypatch.setitem(head_loss._LOGITS_AT_ONCE, "cpu", 48 * 2000)
    assert peak_bytes(run) < whole / 4
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


class HostTraffic(TorchDispatchMode):
    def __torch_dispatch__(self, function, _types, arguments=(), options=None):
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        assert "lift_fresh" not in str(function) and not any(x.is_cpu and x.ndim for x in tensors), function
        return function(*arguments, **options or {})


@pytest.mark.parametrize("mixer", MIXERS)
def test_a_pass_neither_reads_from_the_device_nor_copies_to_it(mixer, monkeypatch):
    """The meta device holds no values, so any read fails."""
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _kind, **options: autocast("cpu", **options))
    model, tokens = (
        random_model(mixer=mixer, ternary=True).train().to("meta"),
        torch.ones(2, 9).long().to("meta"),
    )

    def step():
        for layout in (Layout.plain(2, 9, tokens.device), Layout.packed(tokens == 0)):
            model.summed_loss(model.hidden(tokens, None, layout)[0], tokens).backward()

    step()
    with HostTraffic():
        step()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("mixer", MIXERS)
def test_cuda_training_matches_the_cpu(mixer, corpus, tmp_path):
    def trained(device, **settings):
        options = {"mixer": mixer, "steps": 20, "device": device, "set": EXACT | settings, "overwrite": True}
        return pocketlm.train(corpus, tmp_path, **options)

    expected, graphed = trained("cpu", kernels="portable")["bits_per_byte"], trained("cuda", cuda_graphs=True)
    assert "+graphs" in graphed["backend"] and ("+triton" in graphed["backend"]) == (mixer != MIXERS[0])
    for result in (graphed, trained("cuda"), trained("cuda", precision="bfloat16")):
        assert result["bits_per_byte"] == pytest.approx(expected, rel=0.03)
