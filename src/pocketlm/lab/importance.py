"""Which settings explain the scores of a sweep's trials.

Optuna's own measures reflect where its search settled, and with a few dozen trials rank settings at random.
"""

import numpy as np

_RIDGE = 0.5
_WORTH_NAMING = 0.02


def _unexplained(terms: list[np.ndarray], scores: np.ndarray) -> float:
    """The squared error of a ridge regression on trials that it has not seen, each left out in turn."""
    design = np.column_stack([np.ones(len(scores)), *terms])
    penalty = np.diag([0] + [_RIDGE] * (design.shape[1] - 1))
    influence = design @ np.linalg.solve(design.T @ design + penalty, design.T)
    return float(np.square((scores - influence @ scores) / (1 - influence.diagonal())).sum())


def _terms(values: list[float] | list[str]) -> np.ndarray:
    """A column for each choice; or, for a number, a parabola in its rank."""
    distinct, ranks = np.unique(values, return_inverse=True)
    if isinstance(values[0], str):
        return 2 * np.eye(len(distinct))[ranks]
    centred = (ranks - ranks.mean()) / (ranks.std() or 1)
    return np.column_stack([centred, centred**2 / 2])


def importance(settings: list[dict[str, float | str]], scores: list[float]) -> dict[str, float]:
    """Shares of the scores' variance, the most telling setting first. Those that predict nothing get 0."""
    capped = np.minimum(scores, np.quantile(scores, 0.9))  # one wild trial would be all there is to explain
    left = {key: _terms([own[key] for own in settings]) for key in settings[0]}  # type: ignore[arg-type]
    chosen: list[np.ndarray] = []
    shares, whole = {}, _unexplained([], capped)
    while left and np.ptp(capped):
        gains = {
            key: (_unexplained(chosen, capped) - _unexplained([*chosen, terms], capped)) / whole
            for key, terms in left.items()
        }
        best = max(gains, key=lambda key: gains[key])
        if gains[best] < _WORTH_NAMING:
            break
        shares[best] = gains[best]
        chosen.append(left.pop(best))
    return shares | dict.fromkeys(left, 0.0)
