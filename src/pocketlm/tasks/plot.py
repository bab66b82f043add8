"""A picture of a task's predictions and errors."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .base import UNSCORED, Examples, Task
from .forecast import Series

_SHOWN, _MOST_COLUMNS = 48, 4


def _drawable(name: str) -> str:
    """The bundled font has Latin, Greek and Cyrillic letters."""
    return name if max(name, default="") < "\u0500" else "Value"


def _classes(top: Axes, bottom: Axes, test: Examples, predictions: np.ndarray) -> None:
    scored, wrong = test.targets != UNSCORED, predictions != test.targets
    top.plot(test.targets[scored][:_SHOWN], "o", fillstyle="none", markersize=9, label="target")
    top.plot(predictions[scored][:_SHOWN], ".", label="prediction")
    top.set(xlabel=f"The first {_SHOWN} answers", ylabel="Class")
    groups = test.targets if scored.ndim == 1 else scored.nonzero()[1]
    places, inverse = np.unique(groups, return_inverse=True)
    bottom.bar(places, 100 * np.bincount(inverse, wrong[scored]) / np.bincount(inverse), color="C3")
    bottom.set(xlabel="True class" if scored.ndim == 1 else "Position", ylabel="Wrong answers, %")
    bottom.set_ylim(0, max(1, bottom.get_ylim()[1]))
    for axis in (top.yaxis, bottom.xaxis):
        axis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]


def _values(
    top: Axes,
    bottom: Axes,
    test: Examples,
    predictions: np.ndarray,
    baselines: dict[str, np.ndarray],
    task: Task,
) -> None:
    steps, name = np.arange(-test.targets.shape[1], 0) + test.inputs.shape[1] + 1, task.names[-1]
    top.plot(steps, test.targets[-1, :, -1], label="target")
    top.plot(steps, predictions[-1, :, -1], label="prediction")
    top.set_xlabel(f"Step of the last test window, for the last of {len(task.names)} features")
    top.set_ylabel(_drawable(name), parse_math=False)
    guesses = {"model": predictions} | baselines
    for (label, guess), colour in zip(guesses.items(), ("C1", "C7", "C2"), strict=True):
        errors = np.ma.masked_invalid(np.square(guess - test.targets))
        bottom.plot(steps, errors.mean((0, 2)), colour, label=label.replace("_", " "))
    bottom.set(xlabel="Step, over all test windows and features", ylabel="Mean squared error")
    bottom.set_ylim(bottom=0)
    bottom.legend(loc="upper left", bbox_to_anchor=(1, 1))


def plot(
    title: str,
    task: Task,
    test: Examples,
    predictions: np.ndarray,
    baselines: dict[str, np.ndarray],
    forecast: Sequence[dict[str, float]] = (),
) -> bytes:
    """A PNG."""
    names = list(forecast[0])[:_MOST_COLUMNS] if forecast else []
    figure = Figure(figsize=(9, 6 + 2 * len(names)), layout="constrained")
    *panels, top, bottom = figure.subplots(2 + len(names))
    for panel, name in zip(panels, names, strict=True):
        assert isinstance(task, Series)
        past = [row[name] for row in task.last_rows()]
        panel.plot(range(1 - len(past), 1), past, label="readings")
        panel.plot(range(1, 1 + len(forecast)), [row[name] for row in forecast], label="forecast")
        panel.set_xlabel("Rows after the file's last")
        panel.set_ylabel(_drawable(name), parse_math=False)
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1))
    if task.names:
        _values(top, bottom, test, predictions, baselines, task)
    else:
        _classes(top, bottom, test, predictions)
    top.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle(title, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
