"""Whether a difference is real."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit  # Student's quantiles, in half the import time of scipy.stats

FALSE_ALARMS = 0.05  # the chance that a comparison of equal arms calls any of them different


class Difference(NamedTuple):
    mean: float | None
    interval: tuple[float, float] | None
    verdict: str


def _margin(differences: Sequence[float], tail: float) -> float:
    count = len(differences)
    return float(stdtrit(count - 1, 1 - tail) * np.std(differences, ddof=1) / count**0.5)


def paired_difference(
    first: Mapping[int, float | None],
    arm: Mapping[int, float | None],
    comparisons: int,
    lower_is_better: bool,
) -> Difference:
    """Values are by seed, and None for a failed run. The interval is Student's, widened by Bonferroni's rule.

    Each pair of arms has its own variance, so that one erratic arm neither hides nor fakes the others' gaps.
    """
    pairs = [(first[seed], arm[seed]) for seed in arm if seed in first]
    differences = [ours - theirs for theirs, ours in pairs if ours is not None and theirs is not None]
    if len(differences) < 2:
        return Difference(differences[0] if differences else None, None, "inconclusive")
    mean, margin = float(np.mean(differences)), _margin(differences, FALSE_ALARMS / 2 / comparisons)
    ahead = (mean < 0) == lower_is_better
    # Leaving out the seeds on which an arm failed flatters it, so such an arm cannot win.
    flattered = None in (arm if ahead else first).values()
    verdict = "inconclusive" if abs(mean) <= margin or flattered else "better" if ahead else "worse"
    return Difference(mean, (mean - margin, mean + margin), verdict)


def gain_holds(gains: Sequence[float]) -> bool:
    """A one-sided test, for a change that was picked on other seeds than these."""
    return float(np.mean(gains)) > _margin(gains, FALSE_ALARMS)
