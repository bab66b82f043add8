"""The corpus trie, and training on it."""

import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from conftest import prose, random_model
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import pocketlm
from pocketlm.config.overrides import build_run, with_preset
from pocketlm.config.training import RunConfig, TrainingConfig
from pocketlm.data.trie import build_trie
from pocketlm.formats.trie_store import cached_trie
from pocketlm.lab.record import Experiment
from pocketlm.nn import Backbone, Layout
from pocketlm.nn.engine import TorchEngine
from pocketlm.training.caps import Caps
from pocketlm.training.fresh_samples import FreshSamples
from pocketlm.training.loop import Position
from pocketlm.training.subtrees import Subtrees, units

CPU, BOUNDARY = torch.device("cpu"), 0
streams = st.lists(st.integers(0, 3), min_size=2, max_size=70).map(lambda tokens: np.array(tokens, np.int32))
boundaries = st.sampled_from([None, BOUNDARY])


def windows_of(stream, depth, boundary):
    for start in range(len(stream) - 1):
        window = stream[start : start + depth + 1].tolist()
        yield tuple(window[: window.index(boundary, 1) + 1] if boundary in window[1:] else window)


def successors(stream, depth, boundary):
    found = defaultdict(Counter)
    for window in windows_of(stream, depth, boundary):
        for length in range(1, len(window)):
            found[window[:length]][window[length]] += 1
    return found


def entropy(counts):
    return -sum(n / counts.total() * math.log(n / counts.total()) for n in counts.values())


@given(streams, st.sampled_from([1, 2, 5, 40]), boundaries)
def test_the_trie_holds_what_counting_every_window_finds(stream, depth, boundary):
    trie, expected = build_trie(stream, depth, boundary), successors(stream, depth, boundary)
    heads = sorted(prefix for prefix in expected if len(prefix) == 1 or len(expected[prefix[:-1]]) > 1)
    assert (trie.positions, len(trie.node_key)) == (len(expected), len(heads))
    assert trie.radix_nodes == sum(
        len(prefix) == depth or len(after) > 1 for prefix, after in expected.items()
    )
    assert trie.events == sum(counts.total() for counts in expected.values())
    assert trie.node_mass.tolist() == [expected[head].total() for head in heads]
    for first in range(len(trie.leaf_length)):
        leaves = np.arange(first, min(first + 4, len(trie.leaf_length)))
        for window, nodes in zip(trie.tokens(leaves, depth + 1), trie.nodes(leaves, depth), strict=True):
            for length in range(1, (window >= 0).sum()):
                prefix, node = tuple(window[:length]), nodes[length - 1]
                assert heads[node] == max(head for head in heads if prefix[: len(head)] == head)
                if length == trie.node_end[node]:
                    assert trie.node_entropy[node] == pytest.approx(entropy(expected[prefix]), abs=1e-5)
                    assert expected[prefix][trie.node_likeliest[node]] == max(expected[prefix].values())


def test_a_stored_trie_is_mapped_and_a_damaged_one_rebuilt(tmp_path):
    stream = np.random.default_rng(0).integers(9, size=100_000, dtype=np.int32)
    expected = build_trie(stream, 6).node_mass
    assert not cached_trie(stream, 6, None, tmp_path).node_mass.flags.writeable
    path = next(tmp_path.glob("*/node_mass.npy"))
    written = path.stat().st_mtime_ns
    cached_trie(stream, 6, None, tmp_path)
    assert path.stat().st_mtime_ns == written
    for damaged in (path.read_bytes()[:-4] + b"\7\7\7\7", path.read_bytes()[:500]):
        path.write_bytes(damaged)
        assert np.array_equal(cached_trie(stream, 6, None, tmp_path).node_mass, expected)


def run_of(model, **training):
    return RunConfig(model=model.config, training=TrainingConfig(schedule="subtrees", **training))


def gradients(model, loss):
    return torch.cat(
        [
            part.flatten()
            for part in torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        ]
    )


def whole_pass(model, trie, **training):
    """The sum of all events' losses, from every unit."""
    objective, total = Subtrees(trie, run_of(model, **training), CPU), 0
    for step in range(len(units(trie, training.get("partition_depth", 1)))):
        total = total + sum(objective.losses(model, Position(step), 0)) * objective.step_tokens
    return total


def small(mixer="attention", **settings):
    return random_model(mixer=mixer, vocab_size=4, width=8, **settings).double()


@pytest.mark.parametrize("mixer", ["attention", "conv,delta", "dplr,h4"])
@given(streams, st.integers(1, 6), st.integers(0, 3), boundaries, st.sampled_from([16, 4096]))
def test_loss_and_gradients_equal_those_of_plain_windows(mixer, stream, depth, partition, boundary, slices):
    model, trie = small(mixer), build_trie(stream, depth, boundary)
    actual = whole_pass(model, trie, partition_depth=min(partition, depth), slice_positions=slices)
    windows = [torch.tensor(window) for window in windows_of(stream, depth, boundary)]
    padded = torch.nn.utils.rnn.pad_sequence(windows, batch_first=True, padding_value=-1)
    expected = cross_entropy(
        model(padded[:, :-1].clamp(min=0))[0].mT, padded[:, 1:], ignore_index=-1, reduction="sum"
    )
    assert actual.item() == pytest.approx(expected.item(), rel=1e-10)
    ours, theirs = gradients(model, actual), gradients(model, expected)
    assert (ours - theirs).norm() <= 1e-10 * theirs.norm()


STREAM = np.append(np.random.default_rng(0).choice([1, 2, 3], 200, p=[0.7, 0.2, 0.1]), BOUNDARY).astype(
    np.int32
)


@pytest.mark.parametrize(
    ("name", "weight"), [("uniform", lambda _: 1), ("log", math.log1p), ("sqrt", math.sqrt)]
)
@torch.no_grad()
def test_node_weights_and_the_entropy_term(name, weight):
    model, expected = small(), 0
    for prefix, counts in successors(STREAM, 4, BOUNDARY).items():
        chances = model(torch.tensor([prefix]))[0][0, -1].log_softmax(0)
        surprise = -sum(count * chances[token] for token, count in counts.items()) / counts.total()
        expected += weight(counts.total()) * (1 + 2 * entropy(counts) / math.log(4)) * surprise
    options = {"node_weight": name, "entropy_weight": 2, "slice_positions": 16, "partition_depth": 2}
    assert whole_pass(model, build_trie(STREAM, 4, BOUNDARY), **options).item() == pytest.approx(
        expected.item()
    )


def test_cutting_ancestor_gradients_keeps_the_loss_and_loses_more_and_more():
    model, trie = small(), build_trie(STREAM, 6)
    losses = [whole_pass(model, trie, ancestor_gradient=kind) for kind in ("exact", "truncated", "none")]
    assert [loss.item() for loss in losses] == pytest.approx([losses[0].item()] * 3, rel=1e-12)
    top = [
        torch.autograd.grad(loss, model.blocks[1].mixer.qkv.weight, retain_graph=True)[0] for loss in losses
    ]
    assert torch.allclose(top[0], top[1]) and not torch.allclose(top[0], top[2])
    exact, truncated, none = (gradients(model, loss) for loss in losses)
    assert 1e-4 < (truncated - exact).norm() < (none - exact).norm()


@pytest.mark.parametrize("predecessors", ["mass", "occurrence"])
def test_slicing_changes_nothing_with_an_injection(predecessors):
    model = random_model(mixer="attention", vocab_size=4, width=8, injection="slot")
    trie = build_trie(STREAM, 4)
    whole, sliced = (
        whole_pass(model, trie, predecessors=predecessors, slice_positions=size) for size in (4096, 16)
    )
    assert sliced.item() == pytest.approx(whole.item(), rel=1e-6)


def test_a_fresh_sample_grows_when_its_halves_disagree():
    model = small()
    with torch.no_grad():
        model.norm.weight.zero_()  # it predicts uniformly, as the text is, so its gradient is all noise
    trie = build_trie(np.random.default_rng(0).integers(4, size=20_000, dtype=np.int32), 4)
    objective, sizes = FreshSamples(trie, run_of(model, batch_size=16), CPU), []
    for step in range(150):
        model.zero_grad()
        for loss in objective.losses(model, Position(step), 0):
            loss.backward()
        sizes.append(objective.step_tokens)
    assert sizes[0] == 16 * 4 and sizes[-1] > 1.5 * sizes[0]


@pytest.mark.parametrize(("source", "power"), [("mass", 1), ("uniform", 0), ("inverse", -1)])
def test_a_node_receives_the_weighted_mean_of_the_caps_before_it(source, power):
    stream = np.concatenate([STREAM[:90], [BOUNDARY], STREAM[90:]]).astype(np.int32)
    trie, windows = build_trie(stream, 3, BOUNDARY), list(windows_of(stream, 3, BOUNDARY))
    leaves = np.arange(len(trie.leaf_length))
    paths = {
        tuple(w[w >= 0]): n[: (w >= 0).sum() - 1]
        for w, n in zip(trie.tokens(leaves, 4), trie.nodes(leaves, 3), strict=True)
    }
    caps, counts = Caps(trie, run_of(small(), predecessors=source), CPU, BOUNDARY), defaultdict(Counter)
    cap_nodes = np.flatnonzero(trie.node_end == 3)
    caps.record(
        cap_nodes, np.arange(len(cap_nodes)), torch.tensor(cap_nodes)[None, :, None].expand(1, -1, 8) * 10
    )
    caps.update()
    for start in range(3, len(windows)):
        if BOUNDARY not in stream[start - 2 : start + 1]:
            assert caps.for_windows(np.array([start]))[0, 0, 0] == pytest.approx(
                paths[windows[start - 3]][-1]
            )
            for node in set(paths[windows[start]]):
                counts[node][paths[windows[start - 3]][-1]] += 1
    expected = [
        np.average(list(counts[node]), weights=np.array([*counts[node].values()], float) ** power)
        if counts[node]
        else 0
        for node in range(len(trie.node_key))
    ]
    assert caps.for_nodes(np.arange(len(expected)))[:, 0].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("injection", ["add", "learned", "slot"])
@torch.no_grad()
def test_evaluation_carries_the_state_of_the_window_before(injection):
    model, tokens = random_model(mixer="attention", context=5, injection=injection), torch.arange(16)
    model.injection.fill.fill_(0.5)
    carried, layout = None, Layout.plain(1, 5, CPU)
    for block in tokens[:-1].view(3, 1, 5):
        hidden, _ = model.hidden(block, None, layout, carried)
        carried = 0.5 * hidden[:, -1:]
    expected = cross_entropy(model.project(hidden)[0], tokens[-5:], reduction="none").numpy()
    (carrying, _), (alone, _) = TorchEngine(model).score([tokens.numpy(), tokens[-6:].numpy()], [5, 5])
    assert carrying == pytest.approx(expected, abs=1e-4)
    assert np.abs(alone - expected).max() > 0.01


def test_the_reference_model_has_the_published_size():
    assert (
        Backbone(build_run(with_preset({"preset": "agpt", "vocab_size": 65})).model).parameter_count()
        == 108_481
    )


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("trie") / "text.txt"
    path.write_text(prose(1500), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    "settings",
    [{}, {"schedule": "subtrees", "optimizer": "rmsprop", "injection": "slot"}],
    ids=["fresh", "caps"],
)
def test_training_reports_both_protocols_on_the_tail_and_resumes_exactly(
    text, tmp_path, settings, monkeypatch
):
    options = {
        "preset": "agpt",
        "steps": 60,
        "context": 6,
        "set": settings | {"checkpoint_seconds": 1e-9},
        "device": "cpu",
    }
    result = pocketlm.train(text, tmp_path / "whole", **options)
    (tmp_path / "tail.txt").write_text(
        (whole := text.read_text("utf-8"))[-round(0.05 * len(whole)) :], encoding="utf-8"
    )
    for key, fixed in (("byte_perplexity", False), ("fixed_window_byte_perplexity", True)):
        scored = pocketlm.eval(tmp_path / "whole", tmp_path / "tail.txt", fixed_window=fixed)
        assert scored["byte_perplexity"] == pytest.approx(result[key], rel=1e-4)
    assert result["fixed_window_byte_perplexity"] < result["byte_perplexity"] < 6
    assert len(pocketlm.generate(tmp_path / "whole", max_tokens=9, ignore_eos=True)["token_ids"]) == 9

    def interrupted(self, model, position, progress):
        if position.steps == 40:
            raise KeyboardInterrupt
        return losses(self, model, position, progress)

    kind = Subtrees if settings else FreshSamples
    losses = kind.losses
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kind, "losses", interrupted)
        pocketlm.train(text, tmp_path / "broken", **options)
    assert (
        pocketlm.train(text, tmp_path / "broken", resume=True, device="cpu")["bits_per_byte"]
        == result["bits_per_byte"]
    )


def test_the_oracle_lowers_the_training_loss_and_every_control_runs(text, tmp_path):
    shared = {"schedule": "subtrees", "injection": "slot", "context": 3}
    sources = {"predecessors": ["empty", "oracle", "random", "occurrence"]}
    pocketlm.compare(text, tmp_path, preset="agpt", set=shared, vary=sources, steps=200, seeds=1)
    losses = {
        run["given"]["predecessors"]: run["scores"]["train_loss"] for run in Experiment(tmp_path).runs()
    }
    assert len(losses) == 4 and losses["oracle"] < 0.95 * losses["empty"]


@pytest.mark.parametrize(
    "settings",
    [
        {"node_weight": "log"},
        {"partition_depth": 2},
        {"injection": "add"},
        {"schedule": "subtrees", "predecessors": "oracle"},
        {"schedule": "subtrees", "ancestor_gradient": "none", "mixer": "dplr"},
        {"schedule": "subtrees", "injection": "slot", "mixer": "conv"},
        {"schedule": "fresh", "token_dropout": 0.1},
        {"schedule": "fresh", "context": 100},
    ],
)
def test_settings_that_would_not_do_what_they_say_are_refused(text, tmp_path, settings):
    with pytest.raises(pocketlm.PocketError):
        pocketlm.train(text, tmp_path, steps=1, set=settings)
