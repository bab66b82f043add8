import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pocketlm
from pocketlm.kernels import lattice
from pocketlm.retrieval.stages import unit
from pocketlm.retrieval.vectors import KINDS, centre_of

STEPS = np.array(list(itertools.product((-1, 0, 1), repeat=8)))


@given(st.lists(st.integers(-640, 640), min_size=8, max_size=8), st.sampled_from([2, 4, 64]))
def test_the_nearest_point_against_brute_force(numerators, denominator):
    x = np.array(numerators) / denominator  # coarse fractions make ties
    candidates = np.concatenate([np.rint(x - shift) + shift + STEPS for shift in (0, 0.5)])
    candidates = candidates[candidates.sum(1) % 2 == 0]
    found = pocketlm.nearest_e8(x)
    assert (candidates == found).all(1).any()
    assert np.square(found - x).sum() == np.square(candidates - x).sum(1).min()


def test_every_code_has_its_own_point():
    codes = np.unique(np.random.default_rng(0).integers(-128, 128, (5000, 4), np.int8), axis=0)
    points = lattice.decode(codes)
    assert np.array_equal(pocketlm.nearest_e8(points), points)
    assert len(np.unique(points, axis=0)) == len(codes)
    inside = np.linalg.norm(points, axis=1) < 15.9
    assert np.array_equal(lattice.encode(points[inside]), codes[inside])


def test_far_points_are_drawn_in_and_never_wrap_around():
    points = 1000 * np.random.default_rng(0).normal(size=(500, 8))
    assert (unit(lattice.decode(lattice.encode(points))) * unit(points)).sum(1).min() > 0.99


@pytest.mark.parametrize(("kind", "size", "error"), [("int8", 100, 0.002), ("e8", 52, 0.015)])
@pytest.mark.parametrize("count", [1, 301])
def test_codes_keep_cosines_and_every_entry(kind, size, error, count):
    vectors = unit(np.random.default_rng(0).normal(0.5, size=(count, 100)))
    vectors[count // 2 :] = vectors[-1]  # the published index dropped those past 240 in a cell
    coded = KINDS[kind](centre_of(vectors))
    codes = coded.encode(vectors)
    coded.load(codes, 2)
    assert codes.shape == (count, size)
    assert np.abs(coded.cosines(vectors[0]) - vectors @ vectors[0]).mean() < error
    assert len(set(coded.cosines(vectors[0])[count // 2 :])) == 1


def test_bad_points_are_refused():
    for points in (np.zeros(7), np.full(8, np.nan)):
        with pytest.raises(pocketlm.PocketError):
            pocketlm.nearest_e8(points)
