"""Damaged and crafted files end in a one-line error or a result: never in a crash, a hang or a wrong load."""

import json
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY
from encoders import saved_encoder, write_lines

import pocketlm
from pocketlm import PocketError
from pocketlm.formats.files import read_tensors, write_tensors
from pocketlm.formats.packed import FORMAT, VERSION
from pocketlm.formats.reader import read_model
from pocketlm.nn.weights import backbone_of
from pocketlm.retrieval.store import sealed

resource = pytest.importorskip("resource")
STORED = Path(__file__).with_name("stored") / "v1"
ODD = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    7,
    33,
    256,
    4096,
    65_536,
    2**20,
    2**70,
    1e300,
    0.5,
    "",
    "os:abort",
    [],
    {},
    [[1]],
]
ODD += ["learned", "golden", "layer", "none", "tree", "slot", "lite", ["h4"]]


@contextmanager
def within_a_gibibyte():
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def places(value):
    for key in list(value) if isinstance(value, dict) else range(min(3, len(value))):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutate(record, rng):
    holder, key = rng.choice(list(places(record)))
    holder[key] = json.loads(json.dumps(rng.choice(ODD)))
    if rng.random() < 0.1:
        del holder[key]


def mutate_tensor(tensors, rng):
    old = tensors.pop(name := rng.choice(sorted(tensors)))
    changed = [old[:-1], old[None], old.T, old.ravel(), old[:0], old.sum(), np.zeros_like(old)]
    changed += [old.astype(kind) for kind in ("f2", "f8", "i1", "i8", "?")]
    changed += [np.full_like(old, odd if old.dtype.kind == "f" else 127) for odd in (np.nan, 3e38, -1e20)]
    if rng.random() < 0.95:
        tensors[name] = rng.choice(changed)


def survives(*uses):
    """How many of the uses gave a result."""
    results = 0
    for use in uses:
        with suppress(PocketError), within_a_gibibyte(), np.errstate(all="ignore"):
            use()
            results += 1
    return results


@pytest.mark.parametrize("name", ["model.pocket", "h4.pocket"])
def test_crafted_models_with_right_checksums(name, tmp_path, effort):
    def in_the_runtime():
        model = pocketlm.load(path, threads=1)
        model.generate("the fox", max_tokens=5, top_p=0.9, seed=0)
        model.score("the fox sees the river")

    path, outcomes = STORED / name, []
    in_the_runtime()
    for seed in range(30 * effort):
        (tensors, record), rng = read_tensors(STORED / name, FORMAT, VERSION), random.Random(seed)
        with np.errstate(all="ignore"):
            mutate(rng.choice([record, record["model"]]), rng) if seed % 2 else mutate_tensor(tensors, rng)
        write_tensors(path := tmp_path / str(seed), tensors, record)
        outcomes.append(survives(in_the_runtime, lambda: backbone_of(read_model(path))))
    assert {0, 2} <= set(outcomes)


@pytest.mark.parametrize("setting", ["width", "feed_forward_width", "layers"])
def test_a_small_file_cannot_claim_a_vast_model(setting, tmp_path):
    tensors, record = read_tensors(STORED / "model.pocket", FORMAT, VERSION)
    record["model"] |= {"feed_forward_width": 65_536, setting: 256 if setting == "layers" else 65_536}
    write_tensors(tmp_path / "vast", tensors, record)
    for use in (pocketlm.load, lambda path: backbone_of(read_model(path))):
        with within_a_gibibyte(), pytest.raises(PocketError, match="damaged"):
            use(tmp_path / "vast")


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    saved_encoder(folder / "embedder")
    write_lines(folder / "a.jsonl", [{"text": f"the fox number {number}"} for number in range(9)])
    pocketlm.index(
        folder / "a.jsonl", folder / "index", embedder=folder / "embedder", reranker="none", reader="none"
    )
    return folder / "index"


def test_crafted_indexes_with_right_checksums(index, tmp_path, effort):
    columns = [("header", "record"), ("chunks", "record"), ("entries", "entry"), ("postings", "postings")]
    outcomes = []
    for seed in range(20 * effort):
        rng, folder = random.Random(seed), shutil.copytree(index, tmp_path / str(seed))
        table, column = rng.choice(columns)
        with closing(sqlite3.connect(folder / "index.sqlite")) as database, database:
            row, blob = rng.choice(database.execute(f"SELECT rowid, {column} FROM {table}").fetchall())
            if column == "record":
                mutate(record := json.loads(blob[:-4]), rng)
                blob = json.dumps(record).encode()
            else:
                blob = rng.randbytes(rng.choice([len(blob) - 4, 9, rng.randrange(20)]))
            database.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (sealed(blob), row))
        outcomes.append(survives(lambda: pocketlm.ask(folder, "the fox number 3", top=9)))  # noqa: B023
    assert {0, 1} <= set(outcomes)


def test_an_index_cannot_bring_a_query_of_its_own(index, tmp_path):
    folder = shutil.copytree(index, tmp_path / "index")
    with closing(sqlite3.connect(folder / "index.sqlite")) as database:
        endless = (
            "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n) SELECT id, id AS entry FROM n"
        )
        database.executescript(f"DROP TABLE entries; CREATE VIEW entries AS {endless}")
    with within_a_gibibyte(), pytest.raises(PocketError, match="damaged"):
        pocketlm.search(folder, "fox")


def damage(path, how):
    content = path.read_bytes()
    at = next((at for at in range(len(content) // 2, len(content)) if content[at] in b"12345678"), 0)
    flipped = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
    path.write_bytes({"emptied": b"", "cut": content[: len(content) // 2], "flipped": flipped}[how])


DAMAGES = pytest.mark.parametrize("how", ["emptied", "cut", "flipped"])


@DAMAGES
def test_each_file_of_a_run(how, corpus, tmp_path):
    def resumed(folder):
        return pocketlm.train(corpus, folder, steps=4, resume=True)["bits_per_byte"]

    pocketlm.train(corpus, whole := tmp_path / "whole", steps=2, set=TINY)
    expected, refused = resumed(shutil.copytree(whole, tmp_path / "again")), set()
    for name in (path.name for path in whole.glob("[!.]*")):
        damage((folder := shutil.copytree(whole, tmp_path / name)) / name, how)
        try:
            assert resumed(folder) == expected
        except PocketError as error:
            assert f"{name}/{name}" in str(error)
            refused.add(name)
    assert refused == {"checkpoint.safetensors", "config.json", "model.safetensors", "tokenizer.json"}


@DAMAGES
def test_each_kind_of_file_in_the_record(how, tmp_path):
    paths = {path.name.lstrip("0123456789"): path for path in sorted((STORED / "lab").rglob("*.json"))}
    assert {"plan.json", "result.json", ".decided.json"} <= set(paths)
    for number, path in enumerate(paths.values()):
        folder = shutil.copytree(STORED / "lab", tmp_path / str(number))
        damage(folder / path.relative_to(STORED / "lab"), how)
        with pytest.raises(PocketError, match=path.name):
            pocketlm.report(folder)


def test_a_cut_kernel_cache_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    code = "import numpy, pocketlm.kernels.cpu.quantise as q; print(q.ternarise(numpy.eye(2), (2,))[0].sum())"
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", code]) == b"2\n"
        cached = list(tmp_path.rglob("*.nbc"))
        for path in cached:
            damage(path, "cut")
    assert not cached
