"""Next-step forecasting, beside repeat-last and linear baselines."""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..data.table import read_series
from ..errors import PocketError
from .base import Examples, Task

SIZES = {"simple": (192, 4), "moderate": (320, 6), "long": (768, 8)}  # length and features
_NOISE = 0.05
_PERIODS = (6, 96)
_TEST_SHARE = 0.2
_MOST_REGRESSORS = 1024
_FEWEST_ROWS = 100


def _shifted(windows: np.ndarray) -> Examples:
    """The first quarter of a window is only context."""
    windows = windows.astype(np.float32)
    return Examples(
        np.ascontiguousarray(windows[:, :-1]),
        np.ascontiguousarray(windows[:, 1 + (windows.shape[1] - 1) // 4 :]),
    )


def _lagged(examples: Examples, lags: int) -> np.ndarray:
    recent = sliding_window_view(examples.inputs, lags, 1)[:, -examples.targets.shape[1] :]
    return np.pad(recent.reshape(-1, lags * examples.inputs.shape[2]), [(0, 0), (0, 1)], constant_values=1)


class _Forecast(Task):
    def __init__(self, length: int, names: list[str]) -> None:
        self.length, self.names = length, names
        self.model = {"input_features": len(names), "head": "regression", "outputs": len(names)}
        self.defaults = {"width": 64, "layers": 2, "batch_size": 16, "learning_rate": 0.01}

    def _linear(self, test: Examples) -> np.ndarray:
        """Least squares on every feature's recent values, fitted to training examples."""
        lags = max(1, min(self.length // 4, _MOST_REGRESSORS // len(self.names)))
        fitted = self.training_examples(np.random.default_rng(0), -(-60_000 // self.length), 1.0)
        inputs, targets = _lagged(fitted, lags), fitted.targets.reshape(-1, len(self.names))
        gram = (inputs.T @ inputs).astype(float) + 1e-4 * len(inputs) * np.eye(inputs.shape[1])
        weights = np.linalg.solve(gram, inputs.T @ targets)
        rows = (Examples(test.inputs[row, None], test.targets[row, None]) for row in range(len(test.inputs)))
        return np.array([_lagged(row, lags) @ weights for row in rows])

    def scores(self, test: Examples, predictions: np.ndarray) -> dict[str, float]:
        guesses = {
            "mse": predictions,
            "repeat_last_mse": test.inputs[:, -test.targets.shape[1] :],
            "linear_mse": self._linear(test),
        }
        errors = {name: float(np.square(guess - test.targets).mean()) for name, guess in guesses.items()}
        return errors | {"scored": test.targets.size}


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

    def __init__(self, data: Path, length: int = 192, encoding: str | None = None) -> None:
        names, values = read_series(data, encoding)
        if len(values) < _FEWEST_ROWS:
            raise PocketError(
                f"{data} has {len(values)} rows of data, and a forecast needs {_FEWEST_ROWS}: give more"
            )
        self._split = len(values) - round(_TEST_SHARE * len(values))
        super().__init__(max(4, min(length, len(values) - self._split)), names)
        past = values[: self._split]
        self._values = ((values - past.mean(0)) / np.where(past.std(0) > 0, past.std(0), 1)).astype(
            np.float32
        )
        self.epoch_examples = self._split / self.length
        # A series is finite, unlike the generated tasks, so it can be overfitted.
        self.defaults |= {"max_epochs": 60, "dropout": 0.1, "weight_decay": 0.3, "batch_size": 8}

    def _windows(self, starts: np.ndarray) -> Examples:
        return _shifted(self._values[starts[:, None] + np.arange(self.length + 1)])

    def training_examples(self, random: np.random.Generator, count: int, progress: float) -> Examples:
        return self._windows(random.integers(self._split - self.length, size=count))

    def test_examples(self, random: np.random.Generator) -> Examples:
        """Windows whose targets tile the test rows, back from the last."""
        scored = self.length - self.length // 4
        return self._windows(
            np.arange(len(self._values), self._split + scored - 1, -scored)[::-1] - self.length - 1
        )
