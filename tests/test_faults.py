"""Kills at random moments, a full disk, and two writers. `--effort 50` kills each command 50 times."""

import json
import os
import random
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
from conftest import TINY, prose
from encoders import saved_encoder, write_lines
from test_cli import command, result_of

import pocketlm
from pocketlm import PocketError
from pocketlm.formats.files import replacing, write_atomically
from pocketlm.formats.locks import held
from pocketlm.lab.record import Experiment
from pocketlm.lab.trials import read_trials
from pocketlm.retrieval.words import language_of
from pocketlm.training.run_folder import RunFolder

resource = pytest.importorskip("resource")
SETTINGS = [part for key, value in TINY.items() for part in ("--set", f"{key}={value}")]


def stamps(folder, pattern):
    return {(path, path.stat().st_mtime_ns) for path in folder.glob(pattern)}


def kill_at_work(arguments, folder, pattern, delay):
    """Kill a command and its children, so long after it first writes a file of that pattern."""
    before = stamps(folder, pattern)
    with subprocess.Popen(command(*arguments), start_new_session=True, stderr=subprocess.PIPE) as process:
        while stamps(folder, pattern) == before and process.poll() is None:
            time.sleep(0.005)
        time.sleep(delay)
        assert process.poll() is None, process.stderr.read()
        os.killpg(process.pid, signal.SIGKILL)


def test_killed_training_ends_with_the_weights_of_an_unbroken_run(corpus, tmp_path, effort):
    rng, out, reached = random.Random(0), tmp_path / "killed", 0
    # It saves after every step, so most kills fall within a save.
    options = [*SETTINGS, "--steps", 60 * effort + 100, "--threads", 1]
    for count in range(effort):
        arguments = ["train", corpus, "--out", out, *options, "--set", "checkpoint_seconds=1e-6"]
        kill_at_work(arguments + ["--resume"] * bool(count), out, "checkpoint.*", rng.uniform(0, 0.1))
        assert pocketlm.load(out).score("the fox") < 0
        assert reached <= (reached := RunFolder(out).read_checkpoint()[1]["position"]["steps"])
    for folder, resume in ((out, True), (tmp_path / "unbroken", False)):
        settings = TINY | {"checkpoint_seconds": 60}
        pocketlm.train(corpus, folder, steps=60 * effort + 100, threads=1, set=settings, resume=resume)
    ours, theirs = (RunFolder(tmp_path / name).read_checkpoint()[0] for name in ("killed", "unbroken"))
    assert all((ours[name] == theirs[name]).all() for name in theirs)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert (steps := [row["step"] for row in rows if "loss" in row]) == sorted(set(steps))


def test_a_killed_sweep_keeps_every_finished_run(corpus, tmp_path, effort):
    rng, finished = random.Random(0), {}
    arguments = ["sweep", corpus, "--out", tmp_path, *SETTINGS, "--steps", 5, "--threads", 1, "--trials"]
    for _ in range(effort):
        kill_at_work([*arguments, 9000], tmp_path, "runs/[!.]*/result.json", rng.uniform(0, 0.25))
        now = {path: path.read_bytes() for path in tmp_path.glob("runs/[!.]*/result.json")}
        assert finished.items() < now.items()
        finished = now
    wanted = len(read_trials(Experiment(tmp_path), "proposed"))
    result = result_of(*arguments, wanted)
    assert result["complete"] and sorted(row["number"] for row in result["progression"]) == [
        *range(wanted + 1)
    ]
    assert all(path.read_bytes() == content for path, content in finished.items())


def test_killed_indexing_ends_as_an_unbroken_index(tmp_path, effort):
    saved_encoder(tmp_path / "embedder")
    (notes := tmp_path / "notes").mkdir()
    rng, out, sizes = random.Random(0), tmp_path / "killed", [0]
    options = {"embedder": tmp_path / "embedder", "reranker": "none", "threads": 1}
    flags = [part for key, value in options.items() for part in (f"--{key}", value)]
    for count in range(effort):
        while 200 * len(list(notes.iterdir())) < sizes[-1] + 4000:
            name = len(list(notes.iterdir()))
            records = ({"text": f"{prose(20, at)} the file{name} and that row{at}"} for at in range(200))
            write_lines(notes / f"{name:04d}.jsonl", records)
        kill_at_work(["index", notes, "--out", out, *flags], out, "*.sqlite", rng.uniform(0.02, 0.15))
        with pocketlm.Index(out, embedder="none") as index:
            sizes.append(len(index))
        assert sizes[count] <= sizes[-1]
    found = []
    for folder in (out, tmp_path / "unbroken"):
        chunks = pocketlm.index(notes, folder, **options)["chunks"]
        hits = pocketlm.search(folder, "file3 row7 fox", top=50)["hits"]
        found.append((chunks, [(hit["id"], round(hit["score"], 4)) for hit in hits]))
    assert found[0] == found[1]


@contextmanager
def files_of_at_most(size):
    """Writes fail part of the way through, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with pytest.raises(PocketError, match="free space"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_full_disk_leaves_a_run_that_resumes(corpus, tmp_path):
    pocketlm.train(corpus, tmp_path, steps=2, set=TINY)
    checkpoint = (tmp_path / "checkpoint.safetensors").read_bytes()
    for size in (10, 20_000, len(checkpoint) // 2):
        with files_of_at_most(size):
            pocketlm.train(corpus, tmp_path, steps=4, resume=True)
        assert (tmp_path / "checkpoint.safetensors").read_bytes() == checkpoint
        assert pocketlm.load(tmp_path).score("the fox") < 0
    assert pocketlm.train(corpus, tmp_path, steps=4, resume=True)["steps"] == 4


@pytest.mark.parametrize("format", ["packed", "gguf", "hf"])
def test_a_full_disk_leaves_an_earlier_export(format, ternary_model, tmp_path):
    pocketlm.export(ternary_model, tmp_path / "out", format=format)
    before = contents(tmp_path)
    with files_of_at_most(12_000):
        pocketlm.export(ternary_model, tmp_path / "out", format=format, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_full_disk_leaves_an_index_as_it_was(overwrite, tmp_path):
    notes = write_lines(tmp_path / "a.jsonl", [{"text": "the ferry"}])
    pocketlm.index(notes, out := tmp_path / "index", keywords_only=True)
    write_lines(notes, [{"text": f"the tram and that line {prose(90, seed)}"} for seed in range(300)])
    assert language_of("Die alten Häuser am Fluss") == "de"  # its model is unpacked to a file, once
    with files_of_at_most(100_000):
        pocketlm.index(notes, out, keywords_only=True, overwrite=overwrite)
    assert [hit["text"] for hit in pocketlm.search(out, "ferry tram")["hits"]] == ["the ferry"]
    assert pocketlm.index(notes, out, keywords_only=True, overwrite=overwrite)["chunks"] == 300


def test_a_folder_has_one_writer(corpus, tmp_path):
    with held(tmp_path / ".lock"):
        for second in (
            lambda: pocketlm.train(corpus, tmp_path, steps=1, set=TINY),
            lambda: pocketlm.index(corpus, tmp_path, keywords_only=True),
        ):
            with pytest.raises(PocketError, match="another run is writing"):
                second()
    assert not list(tmp_path.glob("[!.]*"))


def test_two_writers_of_one_file_never_mix(tmp_path):
    with pytest.raises(PocketError, match="cannot write"), replacing(tmp_path / "file") as first:
        first.write_text("the first")
        write_atomically(tmp_path / "file", b"second")
    assert contents(tmp_path) == {tmp_path / "file": b"second"}
