import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from pocketlm import ChamberTree, PocketError
from pocketlm.kernels.geometry import unit

KINDS = ["uniform", "clustered", "repeated", "sorted", "nearly equal"]


def keys_of(kind, count, random):
    noise = random.normal(size=(count, 4))
    centres = random.normal(size=(40, 4))[random.integers(40, size=count)]
    angles = np.linspace(0, 3, count)
    along_a_curve = np.stack([np.cos(angles), np.sin(angles), angles, angles**2], 1)
    choices = (noise, centres + 0.02 * noise, centres, along_a_curve, 1 + 1e-7 * noise)
    return unit(choices[KINDS.index(kind)])


@given(
    seed=st.integers(0, 2**31),
    kind=st.sampled_from(KINDS),
    count=st.sampled_from([1, 31, 32, 33, 2500]),
    k=st.sampled_from([1, 5, 32, 50]),
    biased=st.booleans(),
)
def test_search_is_exact_and_causal(seed, kind, count, k, biased):
    random, tree = np.random.default_rng(seed), ChamberTree()
    keys, queries = keys_of(kind, count, random), unit(random.normal(size=(count, 4)))
    biases = biased * np.sin(5 * keys[:, 0])
    parts = [
        tree.search(queries[part], k, temperature=3, keys=keys[part], biases=biases[part])
        for part in np.array_split(np.arange(count), 3)
    ]
    positions, scores, _ = (np.concatenate(column) for column in zip(*parts, strict=True))
    exact = np.where(
        np.tri(count, count + k, dtype=bool), np.pad(3 * queries @ keys.T + biases, [(0, 0), (0, k)]), -np.inf
    )
    np.testing.assert_allclose(scores, -np.sort(-exact)[:, :k], atol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(exact, positions, 1), scores, atol=1e-5)
    assert [len(set(row) - {-1}) for row in positions.tolist()] == [min(k, t + 1) for t in range(count)]
    assert len(tree) == count


@pytest.mark.parametrize("kind", KINDS)
def test_the_keys_scored_barely_grow_with_the_tree(kind):
    def scored(count):
        random, tree = np.random.default_rng(0), ChamberTree()
        tree.insert(keys := keys_of(kind, count, random))
        return tree.search(keys[:: count // 200]).scored.mean()

    assert scored(200_000) < max(2 * scored(4000), 400)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("temperature", [0.5, 4, 60])
def test_attention_with_the_far_field_is_close_to_dense(kind, temperature):
    random, tree = np.random.default_rng(0), ChamberTree(19)
    keys, queries = keys_of(kind, 6000, random), unit(random.normal(size=(100, 4)))
    values = np.tanh(keys @ random.normal(size=(4, 19))) + 0.3 * random.normal(size=(6000, 19))
    biases = keys[:, 1]
    for part in (slice(1000), slice(1000, None)):
        tree.insert(keys[part], values[part], biases[part])
    dense = softmax(temperature * queries @ keys.T + biases, 1) @ values
    error = tree.attend(queries, temperature=temperature) - dense
    assert error.std() < 0.025 * values.std()


def test_without_the_far_field_only_the_best_keys_count():
    random, tree = np.random.default_rng(0), ChamberTree(3)
    (keys, queries), values = unit(random.normal(size=(2, 700, 4))), random.normal(size=(700, 3))
    scores = np.where(np.tri(700, dtype=bool), 2 * queries @ keys.T, -np.inf)
    expected = softmax(np.where(scores >= np.sort(scores)[:, [-8]], scores, -np.inf), 1) @ values
    actual = tree.attend(queries, 8, temperature=2, far_field=False, keys=keys, values=values)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_an_empty_tree_finds_nothing():
    assert ChamberTree().search([1, 0, 0, 0], 2).positions.tolist() == [[-1, -1]]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: ChamberTree().insert([1, 2, 3]),
        lambda: ChamberTree().insert([0, 0, 0, 0]),
        lambda: ChamberTree().insert([1, 0, 0, np.nan]),
        lambda: ChamberTree().insert(np.eye(4), biases=[0, 0, 0, 99]),
        lambda: ChamberTree(2).insert(np.eye(4)),
        lambda: ChamberTree(2).attend(np.eye(4)),
        lambda: ChamberTree().search(np.eye(4), 0),
        lambda: ChamberTree().search(np.eye(4), temperature=-1),
        lambda: ChamberTree().search(np.eye(4), keys=np.eye(4)[:2]),
    ],
)
def test_misuse_is_refused_before_the_kernel_runs(misuse):
    with pytest.raises(PocketError):
        misuse()
