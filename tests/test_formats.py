import dataclasses
import json
import shutil

import numpy as np
import pytest
from conftest import TINY, prose, random_model, saved
from hypothesis import given
from hypothesis import strategies as st

import pocketlm
from pocketlm import PocketError
from pocketlm.formats.packed import pack_trits, unpack_trits
from pocketlm.formats.reader import read_model
from pocketlm.nn.engine import TorchEngine
from pocketlm.nn.weights import backbone_of, stored_of, ternary_arrays
from pocketlm.runtime.rounding import rounded_tensors


@given(rows=st.integers(1, 9), columns=st.integers(1, 40), seed=st.integers(0, 999))
def test_five_trits_share_a_byte(rows, columns, seed):
    trits = np.random.default_rng(seed).integers(-1, 2, (rows, columns), np.int8)
    packed = pack_trits(trits)
    assert packed.nbytes == -(-trits.size // 5)
    assert np.array_equal(unpack_trits(packed, [rows, columns]), trits)


def test_packing_keeps_the_score_in_the_runtime_and_in_pytorch(ternary_model, packed_model):
    text, packed = prose(2000, seed=9), pocketlm.load(packed_model)
    expected = pocketlm.load(ternary_model).score(text)
    assert packed.score(text) == pytest.approx(expected, rel=2e-3)
    packed.engine = TorchEngine(backbone_of(read_model(packed_model)))
    assert packed.score(text) == pytest.approx(expected, rel=2e-3)


def test_a_packed_model_is_not_shrunk_by_being_rounded_again(packed_model):
    stored = read_model(packed_model)
    for name, value in ternary_arrays(backbone_of(stored)).items():
        if name.startswith("blocks"):
            np.testing.assert_allclose(value, stored.tensors[name], rtol=1e-5)


def test_every_backbone_option_survives_packing(tmp_path):
    options = {
        "norm": "layer",
        "bias": True,
        "tied": False,
        "added_positions": "learned",
        "feed_forward": "gelu",
    }
    folder = saved(random_model(ternary=True, **options), tmp_path / "model")
    pocketlm.export(folder, tmp_path / "file")
    assert pocketlm.load(tmp_path / "file").score(prose(300)) == pytest.approx(
        pocketlm.load(folder).score(prose(300)), rel=2e-3
    )
    assert pocketlm.inspect(tmp_path / "file")["parameters"] == pocketlm.inspect(folder)["parameters"]


def test_export_refuses_a_float_model_and_an_existing_file(float_model, ternary_model, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(PocketError, match="is a float model"):
        pocketlm.export(float_model, out)
    assert not out.exists()
    out.write_text("mine")
    with pytest.raises(PocketError, match="--overwrite"):
        pocketlm.export(ternary_model, out)
    assert out.read_text() == "mine"


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "flipped"])
def test_a_damaged_folder_names_the_file(float_model, tmp_path, name, damage):
    path = shutil.copytree(float_model, tmp_path / "model") / name
    content = path.read_bytes()
    flipped = (
        content.replace(b"10000.0", b"20000.0")
        if name == "config.json"
        else content[:-9] + b"\x01" + content[-8:]
    )
    path.write_bytes({"cut": content[: len(content) // 2], "flipped": flipped}.get(damage, b""))
    if damage == "missing":
        path.unlink()
    with pytest.raises(PocketError, match=name):
        pocketlm.load(path.parent)


@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_no_flipped_bit_of_a_packed_file_goes_unnoticed(packed_model, tmp_path_factory, place, bit):
    content, path = bytearray(packed_model.read_bytes()), tmp_path_factory.mktemp("damaged") / "file"
    content[int(place * len(content))] ^= 1 << bit
    path.write_bytes(content)
    with pytest.raises(PocketError, match="file"):
        pocketlm.load(path)


def test_weights_of_another_shape_never_reach_a_kernel(float_model):
    stored = read_model(float_model)
    with pytest.raises(PocketError, match="no tensor"):
        pocketlm.Model(
            dataclasses.replace(stored, config=stored.config.model_copy(update={"feed_forward_width": 99}))
        )


def test_a_later_format_version_asks_for_an_upgrade(float_model, tmp_path):
    config = shutil.copytree(float_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 2}))
    with pytest.raises(PocketError, match=r"version 2.*upgrade"):
        pocketlm.load(config.parent)


@pytest.mark.parametrize("kind", ["byte", "char", "sentencepiece"])
def test_every_tokenizer_travels_with_its_model(kind, corpus, tmp_path):
    trained = pocketlm.train(
        corpus, tmp_path / "model", steps=20, tokenizer=kind, ternary=True, set=TINY, valid=corpus
    )
    pocketlm.export(tmp_path / "model", tmp_path / "file")
    assert pocketlm.inspect(tmp_path / "file")["tokenizer"] == kind
    assert pocketlm.eval(tmp_path / "file", corpus)["bits_per_byte"] == pytest.approx(
        trained["bits_per_byte"], rel=5e-3
    )


def test_the_runtime_rounds_the_matrices_that_pytorch_does():
    mixers = ["conv", "attention", "gamma", "dplr", "selective", "delta", "linear", "h4"]
    model = random_model(ternary=True, mixer=mixers, layers=8, mixer_settings={"gamma": {"stepping": "lite"}})
    np.testing.assert_equal(rounded_tensors(stored_of(model)), ternary_arrays(model))
