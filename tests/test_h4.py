"""The geometry, the mixer against its formula, and the tree inside the runtime."""

import itertools

import numpy as np
import pytest
import torch
from conftest import TINY, prose, random_model, saved
from torch.nn.functional import normalize

import pocketlm
from pocketlm.config.overrides import build_run, with_preset
from pocketlm.evaluation.diagnostics import recall
from pocketlm.kernels import geometry
from pocketlm.kernels.geometry import PHI, ROOTS
from pocketlm.nn import Backbone
from pocketlm.nn.engine import TorchEngine
from pocketlm.runtime.h4 import DENSE_LENGTH


def test_the_roots_generate_the_14400_symmetries_of_the_600_cell():
    vertices = geometry.cell_600()
    products = vertices @ vertices.T
    assert np.allclose(products.diagonal(), 1) and (np.isclose(products, PHI / 2).sum(1) == 12).all()
    images = [(vertices - 2 * np.outer(vertices @ root, root)) @ vertices.T for root in ROOTS]
    assert all(np.allclose(image.max(1), 1) for image in images)
    mirrors = [image.argmax(1).astype(np.uint8) for image in images]
    group = newest = {np.arange(120, dtype=np.uint8).tobytes()}
    while newest := {mirror[list(element)].tobytes() for element in newest for mirror in mirrors} - group:
        group = group | newest
    assert len(group) == 14_400


def test_chambers_are_the_sides_of_the_four_mirrors():
    signs = np.array(list(itertools.product((-1, 1), repeat=4)))[:, ::-1]
    assert geometry.chamber(np.linalg.solve(ROOTS, signs.T).T).tolist() == list(range(16))


def test_golden_positions_and_their_fibonacci_extension():
    table = geometry.golden_positions(20, 6)
    angle = 2 * np.pi * 7 * PHI ** (-1 - 2 / 6)
    assert table[7, 2:4] == pytest.approx(np.array([np.cos(angle), np.sin(angle)]) / 3**0.5, abs=1e-6)
    longer = geometry.fibonacci_extended(table, 40)
    assert np.array_equal(longer[:20], table)
    assert longer[20] == pytest.approx(geometry.unit(table[[13, 5, 2]].sum(0)), abs=1e-6)
    assert longer[38] == pytest.approx(geometry.unit(table[[19, 3, 1]].sum(0)), abs=1e-6)  # 34 is clamped


@torch.no_grad()
def test_the_mixer_follows_its_formula():
    mixer = random_model(mixer="h4", mixer_settings={"h4": {"heads": 1}}).blocks[0].mixer
    x = torch.randn(9, 40)
    q, k, v = mixer.qkv(x).split([4, 4, 40], 1)
    q, k = normalize(normalize(q) @ mixer.nudge[0]), normalize(k)
    sides = torch.sigmoid(3 * k @ mixer.roots.T)
    bias = sum(
        bonus * torch.stack([sides[:, i] if c >> i & 1 else 1 - sides[:, i] for i in range(4)]).prod(0)
        for c, bonus in enumerate(mixer.bonus[0])
    )
    scores = (mixer.log_temperature.exp() * q @ k.T + bias).masked_fill(
        torch.ones(9, 9).triu(1) > 0, -torch.inf
    )
    torch.testing.assert_close(mixer(x[None])[0][0], mixer.out(scores.softmax(1) @ v), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("preset", "parameters"), [("h4-float", 1.04e6), ("h4-ternary", 1.39e6), ("h4-24m", 21.3e6)]
)
def test_presets_have_the_published_sizes(preset, parameters):
    config = build_run(with_preset({"preset": preset, "vocab_size": 23})).model
    assert Backbone(config).parameter_count() == pytest.approx(parameters, rel=0.01)


def test_golden_positions_reach_past_the_context_in_pytorch_and_the_runtime(tmp_path):
    model, tokens = random_model(mixer="h4", added_positions="golden", context=20), np.arange(70)
    ((actual, _),) = pocketlm.load(saved(model, tmp_path), context=100).engine.score([tokens])
    assert actual == pytest.approx(TorchEngine(model).score([tokens])[0][0], abs=1e-4)
    with pytest.raises(pocketlm.PocketError, match="learned positions for 80 tokens"):
        pocketlm.load(saved(random_model(added_positions="learned"), tmp_path), context=81)


def test_a_golden_model_trains_on_at_a_longer_context(corpus, tmp_path):
    origin = saved(random_model(mixer="h4", added_positions="golden", context=20), tmp_path / "short")
    pocketlm.train(corpus, tmp_path / "long", init=origin, context=50, steps=1, set={"learning_rate": 1e-9})
    expected = pocketlm.load(origin, context=50).score(prose(30))
    assert pocketlm.load(tmp_path / "long").score(prose(30)) == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("h4")
    pocketlm.train(
        corpus, out, steps=200, mixer="h4,conv,h4", ternary=True, set=TINY | {"layers": 3}, device="cpu"
    )
    return out


def losses(folder, length, search, threads=None):
    model = pocketlm.load(folder, context=length, search=search, threads=threads)
    window = model.tokenizer.encode(prose(length, seed=5))[: length + 1]
    first, second = model.engine.score([window, window])
    assert np.array_equal(first[0], second[0])
    return first[0]


@pytest.mark.parametrize("length", [32, 128, 3000])
def test_the_tree_costs_little_loss(trained, length):
    assert losses(trained, length, "tree").mean() == pytest.approx(
        losses(trained, length, "dense").mean(), rel=0.005
    )


def test_the_runtime_turns_to_the_tree_by_itself(tmp_path):
    folder = saved(random_model(mixer="conv,h4"), tmp_path)
    auto, dense, tree = (losses(folder, 2500, search) for search in (None, "dense", "tree"))
    assert np.array_equal(auto[:DENSE_LENGTH], dense[:DENSE_LENGTH])
    assert np.array_equal(auto[DENSE_LENGTH:], tree[DENSE_LENGTH:]) and not np.array_equal(auto, dense)
    assert np.array_equal(auto, losses(folder, 2500, None, threads=1))


def test_decoding_through_the_tree_equals_reading_the_same_tokens(tmp_path):
    model = pocketlm.load(saved(random_model(mixer="conv,h4", tied=False), tmp_path), context=2200)
    new = model.stream("ab" * 1000, max_tokens=150, temperature=0, ignore_eos=True).summary()["token_ids"]
    ((_, hits),) = model.engine.score([np.array([256, *b"ab" * 1000, *new])])
    assert hits[2000:].all()


def test_inspect_gives_each_diagnostic_beside_its_chance(trained, corpus):
    found = pocketlm.inspect(trained, corpus)["diagnostics"]
    assert (
        found["top-k recall"]["value"]
        == 1
        > found["top-k recall"]["chance"]
        == found["share of keys scored"]["value"]
    )
    chances = [found[name]["chance"] for name in ("600-cell alignment", "nudge rank", "zero weights")]
    assert chances == pytest.approx([0.965, 1.62, 0.31], rel=0.03)
    assert (
        0 < found["chamber entropy"]["value"] < np.log(16) and 0 < found["chamber preservation"]["value"] < 1
    )
    assert sum(name.startswith("zero weights in blocks.0.") for name in found) == 7
    assert pocketlm.inspect(trained)["diagnostics"].keys() == found.keys()


def test_recall_notices_a_wrong_key():
    assert recall(np.array([[3, 0], [1, -1]]), np.array([[0.0, 1, 2, 3], [0, 3, 1, 2]])) == 0.5
