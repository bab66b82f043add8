"""What every registered mixer must do, alone and inside the backbone."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import random_model, saved
from torch.testing import assert_close

import pocketlm
from pocketlm.config.mixers import mixer_names
from pocketlm.formats.reader import read_model
from pocketlm.kernels.merging import merged, padded_matrix
from pocketlm.nn import Layout
from pocketlm.nn.engine import TorchEngine
from pocketlm.nn.weights import backbone_of

pocketlm.load_plugin(Path(__file__).parents[1] / "examples" / "token_shift.py")

WIDTH = 40
VARIANTS = [(name, {"search": "dense"} if name == "h4" else {}) for name in mixer_names()] + [
    ("attention", {"heads": 4, "kv_heads": 2, "qk_norm": False, "bias": True}),
    ("attention", {"mixer_dim": 72, "heads": 1, "rotary": False}),
    ("conv", {"taps": 5, "mixer_dim": 19, "bias": True}),
    ("gamma", {"variant": "baseline", "shift": "none"}),
    ("gamma", {"variant": "minimal", "discretisation": "zoh", "mixer_dim": 24, "shift": "scalar"}),
    ("gamma", {"stepping": "balanced", "state_size": 5}),
    ("gamma", {"stepping": "lite", "input_gate": False}),
    ("dplr", {"rank": 3, "state_size": 37, "mixer_dim": 19, "output_gate": False}),
    ("selective", {"heads": 3, "mixer_dim": 57, "state_size": 7}),
    ("delta", {"heads": 2, "state_size": 17, "taps": 2}),
    ("h4", {"heads": 3, "mixer_dim": 111, "roots": "random", "search": "dense"}),
]


@pytest.fixture(params=VARIANTS, ids=lambda variant: "-".join([variant[0], *variant[1]]))
def settings(request):
    name, values = request.param
    return {"mixer": name, "mixer_settings": {name: values}}


@pytest.fixture
def mixer(settings):
    return random_model(**settings).blocks[0].mixer


def close(actual, expected):
    assert_close(actual, expected, atol=2e-4, rtol=2e-4)


def in_pieces(mixer, x, sizes):
    state, outputs = None, []
    for piece in x.split(sizes, 1):
        output, state = mixer(piece, state)
        outputs.append(output)
    return torch.cat(outputs, 1)


def test_is_causal_and_does_mix(mixer):
    x = torch.randn(2, 40, WIDTH)
    changed = x.clone()
    changed[:, 17] += 1
    before, after = mixer(x)[0], mixer(changed)[0]
    assert torch.equal(before[:, :17], after[:, :17])
    assert not torch.allclose(before[:, 18], after[:, 18])


@pytest.mark.parametrize("time", [1, 31, 32, 33])
def test_whole_split_and_stepped_agree_in_output_and_gradients(mixer, time):
    x = torch.randn(2, time, WIDTH, requires_grad=True)
    pull, leaves = torch.randn(2, time, WIDTH), [x, *mixer.parameters()]
    whole = mixer(x)[0]
    gradients = torch.autograd.grad(whole, leaves, pull, materialize_grads=True)
    for size in (1, 20):
        pieces = in_pieces(mixer, x, size)
        close(pieces, whole)
        close(torch.autograd.grad(pieces, leaves, pull, materialize_grads=True), gradients)


def test_stepping_follows_a_weight_update(mixer):
    x = torch.randn(1, 12, WIDTH)
    before = in_pieces(mixer, x, [10, 1, 1])
    with torch.no_grad():
        for weight in mixer.parameters():
            weight *= 1.5
    after = in_pieces(mixer, x, [10, 1, 1])
    close(after, mixer(x)[0])
    assert not torch.allclose(before, after)


@pytest.mark.parametrize("earlier", [0, 6])
def test_a_padded_row_equals_that_row_alone_and_so_does_its_state(mixer, earlier):
    past, x, following = torch.randn(4, earlier, WIDTH), torch.randn(4, 35, WIDTH), torch.randn(4, 3, WIDTH)
    lengths = [35, 9, 1, 0]
    output, state = mixer(x, mixer(past)[1] if earlier else None, Layout.padded(torch.tensor(lengths), 35))
    continued = mixer(following, state)[0]
    for row, length in enumerate(lengths):
        alone = mixer(torch.cat([past[row], x[row, :length], following[row]])[None])[0][0]
        close(torch.cat([output[row, :length], continued[row]]), alone[earlier:])


@pytest.mark.parametrize("earlier", [0, 6])
def test_a_packed_document_equals_that_document_alone(mixer, earlier):
    past, x, following = torch.randn(1, earlier, WIDTH), torch.randn(1, 75, WIDTH), torch.randn(1, 3, WIDTH)
    starts = torch.zeros(1, 75, dtype=torch.bool)
    starts[0, [5, 6, 40, 74]] = True
    output, state = mixer(x, mixer(past)[1] if earlier else None, Layout.packed(starts))
    documents = torch.cat([past, x, following], 1).split([earlier + 5, 1, 34, 34, 4], 1)
    alone = torch.cat([mixer(document)[0] for document in documents], 1)
    close(torch.cat([output, mixer(following, state)[0]], 1), alone[:, earlier:])


@pytest.mark.parametrize("ternary", [False, True], ids=["float", "ternary"])
def test_survives_saving_and_the_runtime_equals_pytorch(settings, ternary, tmp_path):
    model = random_model(**settings, ternary=ternary, context=300)
    tokens = np.random.default_rng(0).integers(257, size=301)
    inputs = torch.from_numpy(tokens[None, :-1])
    assert torch.equal(backbone_of(read_model(saved(model, tmp_path)))(inputs)[0], model(inputs)[0])
    (actual, _), (expected, _) = (
        engine.score([tokens])[0] for engine in (pocketlm.load(tmp_path).engine, TorchEngine(model))
    )
    # An activation that lies between two int8 steps may round either way.
    assert np.abs(actual - expected).mean() < (5e-3 if ternary else 1e-5)
    assert np.abs(actual - expected).max() < (0.1 if ternary else 1e-4)


def test_generating_equals_the_whole_sequence_pass(settings, tmp_path):
    model = random_model(**settings, tied=False)
    new = pocketlm.generate(saved(model, tmp_path), "a prompt", max_tokens=60, temperature=0, ignore_eos=True)
    tokens = torch.tensor([[256, *b"a prompt", *new["token_ids"]]])
    assert model(tokens[:, :-1])[0].argmax(-1)[0, 8:].tolist() == new["token_ids"]


def test_a_module_cast_to_bfloat16_stays_close(mixer):
    x = torch.randn(2, 40, WIDTH)
    expected = mixer(x)[0]
    assert (mixer.bfloat16()(x.bfloat16())[0] - expected).norm() < 0.1 * expected.norm()


def branching_windows():
    """Forks of forks, a window that is the start of another, a twin, and one that shares nothing."""
    stem, random = np.arange(37), np.random.default_rng(0)
    twigs = [random.integers(50, 257, size) for size in (9, 20, 1, 33, 5)]
    paths = [
        [stem, twigs[0], twigs[1]],
        [stem, twigs[0], twigs[2]],
        [stem, twigs[3]],
        [stem],
        [stem],
        [twigs[4]],
    ]
    return sorted((np.concatenate(path) for path in paths), key=list)


@pytest.mark.parametrize("capacity", [80, 400])
def test_a_trie_equals_its_sequences_alone_in_output_and_gradients(settings, capacity):
    model, inputs = random_model(**settings), padded_matrix(branching_windows())
    tokens, layout, slots = merged(inputs, capacity, torch.device("cpu"))
    together = model(tokens, None, layout)[0].flatten(0, 1)[slots[inputs >= 0]]
    alone = model(torch.tensor(inputs.clip(min=0)))[0][torch.tensor(inputs >= 0)]
    close(together, alone)
    pull, weights = torch.randn_like(alone) / 100, list(model.parameters())
    close(*(torch.autograd.grad(out, weights, pull, materialize_grads=True) for out in (together, alone)))


def test_scoring_shared_prefixes_once_changes_no_score(settings, tmp_path):
    model, windows = random_model(**settings), branching_windows()
    counts = [2] * len(windows)
    for engine in (pocketlm.load(saved(model, tmp_path)).engine, TorchEngine(model)):
        close(engine.score(windows, counts), [engine.score([window], [2])[0] for window in windows])
