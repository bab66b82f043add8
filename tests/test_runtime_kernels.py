"""The runtime's own kernels against NumPy. test_instruction_sets.py reruns these on other targets."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketlm.kernels.cpu import int8, matmul, target, ternary, tokens
from pocketlm.kernels.cpu.launch import run_on_threads

shapes = st.tuples(
    st.sampled_from([1, 2, 5, 37]), st.sampled_from([1, 16, 75, 700]), st.sampled_from([1, 31, 64, 130])
)


def test_the_instruction_set_is_the_one_asked_for():
    assert target.INTEGER_DOT in os.environ.get("EXPECTED_INTEGER_DOT", " ".join(target.INTEGER_DOTS)).split()


@pytest.mark.parametrize("digits", [False, True], ids=["ternary", "int8"])
@given(shape=shapes, seed=st.integers(0, 2**31), threads=st.integers(1, 3), extreme=st.booleans())
def test_integer_products_are_exact(digits, shape, seed, threads, extreme):
    (rows, inputs, outputs), random, top = shape, np.random.default_rng(seed), 127 if digits else 1
    x, weights = random.integers(-127, 128, (rows, inputs)), random.integers(-top, top + 1, (outputs, inputs))
    if extreme:  # the largest sums, which would overflow a narrow accumulator
        x[:], weights[:] = 127, top
    x[:, 0] = 127  # so that the activations' scale is one
    codes = np.ascontiguousarray(
        (ternary.pack_int8 if digits else ternary.pack_ternary)(weights.astype(np.int8))
    )
    out, scratch = (
        np.zeros((rows, outputs), np.float32),
        np.zeros((threads, ternary.scratch_size(rows, inputs)), np.float32),
    )
    arrays = (x.astype(np.float32), codes, np.ones(outputs, np.float32), out, scratch)
    run_on_threads(ternary.integer_linear.bind(*arrays, scratch.shape[1], *shape, digits), threads)
    # Ternary sums are exact in float32; int8 sums can pass 2^24.
    np.testing.assert_allclose(out, x @ weights.T, rtol=0, atol=2 if digits else 0)


@given(shape=shapes, seed=st.integers(0, 2**31), threads=st.integers(1, 3))
def test_float_products(shape, seed, threads):
    (rows, inputs, outputs), random = shape, np.random.default_rng(seed)
    x, weights = (random.standard_normal((count, inputs), np.float32) for count in (rows, outputs))
    panels, out = np.ascontiguousarray(matmul.pack_floats(weights)), np.zeros((rows, outputs), np.float32)
    run_on_threads(matmul.float_linear.bind(x, panels, out, *shape), threads)
    np.testing.assert_allclose(out, x.astype(float) @ weights.T, atol=2e-4)


def frequencies(logits, temperature=1.0, top_k=0, top_p=1.0):
    """How often each token is drawn, over evenly spaced draws."""
    draws = (np.arange(2000, dtype=np.float32) + 0.5) / 2000
    chosen, position, stop = np.zeros(len(draws), np.int64), np.zeros(1, np.int64), np.zeros(1, np.int64)
    arrays = (logits, np.empty_like(logits), draws, chosen, position, stop)
    bound = tokens.sample.bind(*arrays, len(logits), temperature, top_k, top_p, -1)
    for position[0] in range(len(draws)):
        run_on_threads(bound, 1)
    return np.bincount(chosen, minlength=len(logits)) / len(draws)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.5, 0, 1.0), (2.0, 5, 1.0), (1.0, 0, 0.6), (1.5, 9, 0.7), (1.0, 1, 1.0)],
)
def test_sampling_follows_the_truncated_distribution(temperature, top_k, top_p):
    logits = 2 * np.random.default_rng(0).standard_normal(37, np.float32)
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp(logits[order] / temperature)
    weights[(weights.cumsum() - weights) >= top_p * weights.sum()] = 0
    expected = np.zeros(37)
    expected[order] = weights / weights.sum()
    actual = frequencies(logits, temperature, top_k, top_p)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert not actual[expected == 0].any()


def test_temperature_zero_is_greedy():
    assert frequencies(np.array([-9, -2, -1.999, -5], np.float32), 0.0).tolist() == [0, 0, 1, 0]


@given(st.integers(1, 70), st.integers(1, 90), st.integers(1, 70), st.booleans(), st.sampled_from([1, 2]))
def test_int8_products_are_exact_even_at_their_largest(rows, inputs, outputs, extreme, threads):
    random = np.random.default_rng(rows)
    x, weight = (random.normal(size=(count, inputs)).astype(np.float32) for count in (rows, outputs))
    if extreme:
        x[:], weight[:] = np.sign(x[:, :1]), np.sign(weight[:, :1])
    panels, scales = np.zeros(int8.packed_shape(outputs, inputs), np.int32), np.zeros(outputs, np.float32)
    run_on_threads(int8.pack.bind(weight, panels, scales, outputs, inputs), threads)
    bias, out = random.normal(size=outputs).astype(np.float32), np.zeros((rows, outputs), np.float32)
    scratch = np.zeros((threads, int8.scratch_size(inputs)), np.float32)
    sizes = (scratch.shape[1], rows, inputs, outputs)
    run_on_threads(int8.linear.bind(x, panels, scales, bias, out, scratch, *sizes), threads)
    stored = np.ascontiguousarray(panels[:, 1:].transpose(0, 2, 1)).view(np.int8)
    rounded = stored.reshape(-1, stored.shape[2])[:outputs, :inputs] * scales[:, None].astype(float)
    assert (np.abs(rounded - weight) <= 0.501 * scales[:, None]).all()
    gains = np.float32(127) / np.abs(x).max(1, keepdims=True)
    np.testing.assert_allclose(out, np.rint(x * gains) / gains @ rounded.T + bias, rtol=1e-5, atol=1e-5)
