"""Next-step forecasting, beside repeat-last and linear baselines."""

import logging
from pathlib import Path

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

    def _linear(self, test: Examples) -> np.ndarray:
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
        weights = np.linalg.solve(gram, moments)
        return np.array(
            [_lagged(Examples(x[None], y[None]), lags) @ weights for x, y in zip(*test, strict=True)]
        )

    def baselines(self, test: Examples) -> dict[str, np.ndarray]:
        return {"repeat_last": test.inputs[:, -test.targets.shape[1] :], "linear": self._linear(test)}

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

    def __init__(self, data: Path, length: int | None = None, encoding: str | None = None) -> None:
        names, values = read_series(data, encoding)
        if len(values) < _FEWEST_ROWS:
            raise PocketError(
                f"{data} has {len(values)} rows of data, and a forecast needs {_FEWEST_ROWS}: give more"
            )
        self._split = len(values) - round(_TEST_SHARE * len(values))
        test_rows, varies = len(values) - self._split, values[: self._split].std(0) > 0
        if length and not 4 <= length <= test_rows:
            raise PocketError(
                f"--length is {length}: give from 4 to {test_rows}, the rows in the last fifth of {data}"
            )
        if not varies.any():
            raise PocketError(f"no column of {data} varies before its last fifth: give a series that does")
        if not varies.all():
            log.info("Not forecast, being constant in training: %s.", ", ".join(np.array(names)[~varies]))
        super().__init__(
            length or min(192, test_rows), [f"{name}, standardised" for name in np.array(names)[varies]]
        )
        past = values[: self._split, varies]
        self._values = ((values[:, varies] - past.mean(0)) / past.std(0)).astype(np.float32)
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
        test.targets[0, : self._split - (ends[0] - scored)] = np.nan
        return test
