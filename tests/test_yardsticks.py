"""The floor, the overlap and the verdicts that comparisons are held against."""

import math
from collections import Counter

import numpy as np
import pytest
from conftest import prose
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pocketlm.data.built_in import fibonacci_text
from pocketlm.data.tokenizer_kinds import BpeTokenizer, ByteTokenizer
from pocketlm.evaluation.kneser_ney import KneserNey
from pocketlm.evaluation.overlap import SPAN, overlap
from pocketlm.evaluation.rolling import RollingText
from pocketlm.lab.verdicts import gain_holds, paired_difference

END = 256


def slow_chance(text, order, history, symbol):
    """The textbook recursion, for a text whose counts allow estimated discounts."""
    stream = [END] * (order - 1) + [*text.encode(), END]

    def grams(length):
        return [tuple(stream[stop - length : stop]) for stop in range(order, len(stream) + 1)]

    chance = 1 / 257
    for length in range(1, len(history) + 2):
        top = length == len(history) + 1
        counts = Counter(grams(length) if top else (gram[1:] for gram in set(grams(length + 1))))
        tally = Counter(counts.values())
        y = tally[1] / (tally[1] + 2 * tally[2] or 1)
        discounts = [j / 2 if length == 1 else j - (j + 1) * y * tally[j + 1] / tally[j] for j in (1, 2, 3)]
        context = tuple(history[len(history) - length + 1 :])
        if after := {gram[-1]: count for gram, count in counts.items() if gram[:-1] == context}:
            taken = {following: discounts[min(count, 3) - 1] for following, count in after.items()}
            kept = after.get(symbol, 0) - taken.get(symbol, 0)
            chance = (kept + sum(taken.values()) * chance) / sum(after.values())
    return chance


def test_kneser_ney_equals_the_textbook_recursion():
    text, window = math.__doc__ + stats.ttest_rel.__doc__[:4000], list(b"the sample of Zq")
    ((losses, _),) = KneserNey([text], ByteTokenizer(), 3).score([np.array(window)], [len(window) - 1])
    expected = [slow_chance(text, 3, window[max(0, at - 2) : at], window[at]) for at in range(1, len(window))]
    assert np.exp(-losses) == pytest.approx(expected)


@given(st.text("ab c", min_size=1, max_size=80), st.text("abx", min_size=1, max_size=9))
def test_kneser_ney_chances_sum_to_one(text, history):
    windows = [np.array([*history.encode(), symbol]) for symbol in range(257)]
    scores = KneserNey([text], ByteTokenizer()).score(windows, [1] * 257)
    assert sum(math.exp(-losses[-1]) for losses, _ in scores) == pytest.approx(1)


def test_the_floor_loses_its_history_where_a_model_does_whatever_the_tokens():
    train, valid = [prose(3000)], [prose(300, seed=1)]

    def floor(tokenizer, context):
        return RollingText(valid, tokenizer, context).likelihood(KneserNey(train, tokenizer)).bits_per_byte

    assert floor(BpeTokenizer.train(train, 300), 10**5) == pytest.approx(floor(ByteTokenizer(), 10**5))
    assert floor(ByteTokenizer(), 4) > 1.2 * floor(ByteTokenizer(), 10**5)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 900), st.integers(1, 150)), min_size=1, max_size=5))
def test_overlap_counts_the_bytes_in_copied_spans(pieces):
    seen, fresh = (np.random.default_rng(seed).bytes(600).hex() for seed in (0, 1))
    valid = "".join((seen if copied else fresh)[at : at + size] for copied, at, size in pieces)
    starts = [at for at in range(len(valid) - SPAN + 1) if valid[at : at + SPAN] in seen]
    assert overlap([seen], [valid]) == len({at + step for at in starts for step in range(SPAN)}) / len(valid)


def test_short_duplicates_and_the_fibonacci_text_overlap():
    text = fibonacci_text()
    assert (len(text), text[:1775]) == (14_792, text[1775:3550])
    assert overlap([text[:13_000]], [text[13_000:]]) == 1
    assert overlap(["one", "two"], ["two", "six"]) == 0.5


def difference(first, arm, comparisons=1, lower_is_better=True):
    return paired_difference(dict(enumerate(first)), dict(enumerate(arm)), comparisons, lower_is_better)


def test_the_interval_is_a_corrected_paired_t_interval():
    first, arm = np.random.default_rng(0).normal(size=(2, 5))
    assert difference(first, arm, 4).interval == pytest.approx(
        stats.ttest_rel(arm, first).confidence_interval(1 - 0.05 / 4)
    )


@pytest.mark.parametrize("arms", [2, 3])
def test_false_alarms_are_rare_and_a_real_gap_is_found(arms):
    draws = np.random.default_rng(0).normal(size=(4000, arms, 5))
    alarms = [any(difference(a, b, arms - 1).verdict != "inconclusive" for b in rest) for a, *rest in draws]
    found = [difference(a, b - 3, arms - 1).verdict == "better" for a, b, *_ in draws]
    assert np.mean(alarms) < 0.05 + 3 * math.sqrt(0.05 * 0.95 / len(draws))
    assert np.mean(found) > 0.8


def test_verdicts_at_the_edges():
    assert difference([2.0], [1.0]) == (-1, None, "inconclusive")
    assert difference([1, 1, 1], [1, 1, 1]).verdict == "inconclusive"
    assert difference([2, 2.1, 2], [1, 1, 1], lower_is_better=False).verdict == "worse"
    assert difference([2, 2.1, 2, 2], [1, 1, 1, None]).verdict == "inconclusive"
    assert difference([1, 1, 1, 1], [2, 2.1, 2, None]).verdict == "worse"
    assert gain_holds([0.1, 0.11, 0.12])
    assert not gain_holds([0.01, 0.3, 0.02])
