"""Next-step forecasting, beside repeat-last and linear baselines."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..data.series import read_series
from ..errors import PocketError
from .base import Examples, Task

SIZES = {"simple": (192, 4), "moderate": (320, 6), "long": (768, 8)}  # length and features
_NOISE = 0.05
_PERIODS = (6, 96)
_TEST_SHARE = 0.2
_MOST_REGRESSORS = 512
_ROWS_A_REGRESSOR = 20
_FEWEST_ROWS = 100
_FAULT_CODES = (999, 999.9, 6999, 7999, 9999, 9999.9, 99_999, 32_767, 32_768, 65_535)
_ORIGINS = 50  # of the forecasts of several steps that are scored

Guess = Callable[[Examples], np.ndarray]

log = logging.getLogger(__name__)


def _shifted(windows: np.ndarray) -> Examples:
    """The first quarter of a window is only context."""
    windows = windows.astype(np.float32)
    return Examples(
        np.ascontiguousarray(windows[:, :-1]),
        np.ascontiguousarray(windows[:, 1 + (windows.shape[1] - 1) // 4 :]),
    )


def _lagged(examples: Examples, lags: int, stride: int = 1) -> np.ndarray:
    """A row for every `stride`-th target: each feature's last `lags` values, and a one."""
    recent = sliding_window_view(examples.inputs, lags, 1)[:, -examples.targets.shape[1] :: stride]
    return np.pad(recent.reshape(-1, lags * examples.inputs.shape[2]), [(0, 0), (0, 1)], constant_values=1)


def _repeated(examples: Examples) -> np.ndarray:
    return examples.inputs[:, -examples.targets.shape[1] :]


def _rolled(guess: Guess, windows: np.ndarray, steps: int) -> np.ndarray:
    """[windows, steps, features]: each guess becomes the next input."""
    rows = []
    for _ in range(steps):
        rows.append(guess(Examples(windows, windows[:, -1:])).astype(np.float32))
        windows = np.concatenate([windows[:, 1:], rows[-1]], 1)
    return np.concatenate(rows, 1)


def _without_fault_codes(values: np.ndarray, known: int) -> np.ndarray:
    """Loggers write a code for no reading. It counts only far outside the `known` rows' range."""
    coded = np.isin(np.abs(values), _FAULT_CODES)
    ordinary = np.ma.masked_invalid(np.where(coded, np.nan, values)[:known])
    far = np.abs(values - ordinary.mean(0)) > 10 * np.ma.ptp(ordinary, 0)
    if (faults := coded & far.filled(False)).any():
        log.info("Taken as no reading: %s.", ", ".join(f"{code:g}" for code in np.unique(values[faults])))
    return np.where(faults, np.nan, values)


def _filled(values: np.ndarray) -> np.ndarray:
    """A gap holds the reading before it, which tells nothing of the future; at the start, zero."""
    latest = np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))[:, None]))
    return np.nan_to_num(np.take_along_axis(values, latest, 0))


class _Forecast(Task):
    def __init__(self, length: int, names: list[str]) -> None:
        self.length, self.names = length, names
        self.model = {"input_features": len(names), "head": "regression", "outputs": len(names)}
        self.defaults = {"width": 64, "layers": 2, "batch_size": 8, "learning_rate": 0.02}
        self.defaults |= {
            "gamma.state_size": 64,
            "dplr.state_size": 64,
            "longest_memory": min(length / 6, 10_000),
        }

    @cached_property
    def _lags_and_weights(self) -> tuple[int, np.ndarray]:
        """Least squares, fitted to a few rows each of many training examples: one's rows are all alike."""
        features, stride, random = len(self.names), max(1, self.length // 20), np.random.default_rng(0)
        regressors = min(_MOST_REGRESSORS, self.epoch_examples * self.length / _ROWS_A_REGRESSOR)
        lags = max(1, min(self.length // 4, int(regressors / features)))
        gram, moments = np.eye(lags * features + 1), np.zeros((lags * features + 1, features))
        for _ in range(20):
            fitted = self.training_examples(random, 200, 1.0)
            inputs = _lagged(fitted, lags, stride)
            gram += inputs.T @ inputs
            moments += inputs.T @ fitted.targets[:, ::stride].reshape(-1, features)
        return lags, np.linalg.solve(gram, moments)

    def _linear(self, test: Examples) -> np.ndarray:
        lags, weights = self._lags_and_weights
        return np.array(
            [_lagged(Examples(x[None], y[None]), lags) @ weights for x, y in zip(*test, strict=True)]
        )

    def baselines(self, test: Examples) -> dict[str, np.ndarray]:
        return {"repeat_last": _repeated(test), "linear": self._linear(test)}

    def scores(
        self, test: Examples, predictions: np.ndarray, baselines: dict[str, np.ndarray]
    ) -> dict[str, float]:
        scored = ~np.isnan(test.targets)
        guesses = {"mse": predictions} | {f"{name}_mse": guess for name, guess in baselines.items()}
        errors = {
            name: float(np.square(guess - test.targets)[scored].mean()) for name, guess in guesses.items()
        }
        return errors | {"scored": int(scored.sum())}


class Sinusoids(_Forecast):
    """Each example mixes half as many sinusoids as it has features, all drawn afresh, and noise."""

    def __init__(self, size: str = "simple") -> None:
        if size not in SIZES:
            raise PocketError(f"unknown size {size!r}: choose from {', '.join(SIZES)}")
        length, features = SIZES[size]
        super().__init__(length, [f"feature {index + 1}" for index in range(features)])

    def training_examples(self, random: np.random.Generator, count: int, progress: float) -> Examples:
        features, waves = len(self.names), len(self.names) // 2
        periods = np.exp(random.uniform(np.log(_PERIODS[0]), np.log(_PERIODS[1]), (count, 1, waves)))
        angles = (
            2 * np.pi * (np.arange(self.length + 1)[:, None] / periods + random.random((count, 1, waves)))
        )
        mixed = np.sin(angles) @ random.normal(0, (2 / waves) ** 0.5, (count, waves, features))
        return _shifted(mixed + _NOISE * random.standard_normal(mixed.shape, np.float32))

    def test_examples(self, random: np.random.Generator) -> Examples:
        return self.training_examples(random, 200, 1.0)


class Series(_Forecast):
    """A CSV file. The last fifth is the test, and columns are standardised by the rest."""

    def __init__(
        self, data: Path, length: int | None = None, encoding: str | None = None, column: Sequence[str] = ()
    ) -> None:
        names, values = read_series(data, encoding)
        if unknown := [name for name in column if name not in names]:
            raise PocketError(
                f"{data} has no column {unknown[0]!r} to forecast: choose from {', '.join(names)}"
            )
        chosen = [names.index(name) for name in column] or range(len(names))
        names, values = [names[at] for at in chosen], values[:, chosen]
        if len(values) < _FEWEST_ROWS:
            raise PocketError(
                f"{data} has {len(values)} rows of data, and a forecast needs {_FEWEST_ROWS}: give more"
            )
        self._split = len(values) - round(_TEST_SHARE * len(values))
        values = _without_fault_codes(values, self._split)
        past = np.ma.masked_invalid(values[: self._split])
        test_rows, varies = len(values) - self._split, past.std(0).filled(0) > 0
        varies &= ~np.isnan(values[self._split :]).all(0)
        if length and not 4 <= length <= test_rows:
            raise PocketError(
                f"--length is {length}: give from 4 to {test_rows}, the rows in the last fifth of {data}"
            )
        if not varies.any():
            raise PocketError(
                f"no column of {data} varies before its last fifth and has readings in it: give one that does"
            )
        if not varies.all():
            log.info(
                "Not forecast, being constant in training or empty after it: %s.",
                ", ".join(np.array(names)[~varies]),
            )
        if gaps := int(np.isnan(values[:, varies]).sum()):
            log.info("%d cells have no reading: each repeats the reading before it, and is not scored.", gaps)
        apart = [f"{name} ({at})" if names.count(name) > 1 else name for at, name in enumerate(names, 1)]
        self._columns = np.array(apart)[varies].tolist()
        super().__init__(length or min(192, test_rows), [f"{name}, standardised" for name in self._columns])
        self._means, self._deviations = past.mean(0).data[varies], past.std(0).data[varies]
        self._readings = ((values[:, varies] - self._means) / self._deviations).astype(np.float32)
        self._values, self.test_rows = _filled(self._readings), test_rows
        self.epoch_examples = self._split / self.length
        # A series is finite, unlike the generated tasks, so it can be overfitted.
        self.defaults |= {"max_epochs": 60, "dropout": 0.1, "weight_decay": 0.3}

    def _windows(self, starts: np.ndarray) -> Examples:
        return _shifted(self._values[starts[:, None] + np.arange(self.length + 1)])

    def training_examples(self, random: np.random.Generator, count: int, progress: float) -> Examples:
        return self._windows(random.integers(self._split - self.length, size=count))

    def test_examples(self, random: np.random.Generator) -> Examples:
        """Windows whose targets tile the test rows, back from the last. Earlier ones are NaN, unscored."""
        scored = self.length - self.length // 4
        ends = np.arange(len(self._values), self._split, -scored)[::-1]
        test = self._windows(ends - self.length - 1)
        test.targets[:] = self._readings[ends[:, None] + np.arange(-scored, 0)]
        test.targets[0, : self._split - (ends[0] - scored)] = np.nan
        return test

    def forecast(self, model: Guess, steps: int) -> dict[str, Any]:
        """The rows after the file's last, by whichever method does best from starts in the test rows."""
        starts = np.linspace(self._split, len(self._values) - steps, _ORIGINS)
        origins = np.unique(starts.astype(int))[:, None]
        windows, truth = (
            self._values[origins + np.arange(-self.length, 0)],
            self._readings[origins + np.arange(steps)],
        )
        guesses = {"model": model, "repeat_last": _repeated, "linear": self._linear}
        errors = {
            name: float(np.square(_rolled(guess, windows, steps) - truth)[~np.isnan(truth)].mean())
            for name, guess in guesses.items()
        }
        best = min(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
        rows = self._in_units(_rolled(guesses[best], self._values[None, -self.length :], steps)[0])
        scores = {f"ahead_{name}_mse".replace("model_", ""): error for name, error in errors.items()}
        return scores | {"forecast_by": best, "forecast": rows}

    def last_rows(self) -> list[dict[str, float]]:
        return self._in_units(self._readings[-self.length :])

    def _in_units(self, standardised: np.ndarray) -> list[dict[str, float]]:
        rows = (standardised * self._deviations + self._means).tolist()
        digits = 4 - np.floor(np.log10(self._deviations)).astype(int)
        return [dict(zip(self._columns, map(round, row, digits.tolist()), strict=True)) for row in rows]
