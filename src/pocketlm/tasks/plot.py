"""A picture of a task's predictions and errors."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .base import UNSCORED, Examples

_SHOWN = 48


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


def _values(top: Axes, bottom: Axes, test: Examples, predictions: np.ndarray, name: str) -> None:
    count = test.targets.shape[1]
    steps = np.arange(-count, 0) + test.inputs.shape[1] + 1
    top.plot(steps, test.targets[0, :, -1], label="target")
    top.plot(steps, predictions[0, :, -1], label="prediction")
    top.set_xlabel("Step of the first test window")
    top.set_ylabel(name, parse_math=False)
    for label, guess, colour in (
        ("model", predictions, "C1"),
        ("repeat last", test.inputs[:, -count:], "C7"),
    ):
        bottom.plot(steps, np.square(guess - test.targets).mean((0, 2)), colour, label=label)
    bottom.set(xlabel="Step, over all test windows", ylabel="Mean squared error")
    bottom.set_ylim(bottom=0)
    bottom.legend(loc="upper left", bbox_to_anchor=(1, 1))


def plot(title: str, test: Examples, predictions: np.ndarray, names: list[str] | None) -> bytes:
    """A PNG. `names` are those of a forecast's features."""
    figure = Figure(figsize=(9, 6), layout="constrained")
    top, bottom = figure.subplots(2)
    if names:
        _values(top, bottom, test, predictions, names[-1])
    else:
        _classes(top, bottom, test, predictions)
    top.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle(title, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
