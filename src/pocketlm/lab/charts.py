"""Where a chart's marks go. The templates draw them as SVG, which keeps a report small and quick to build."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from matplotlib.ticker import MaxNLocator

from .record import Record
from .wording import metric_name

Point = tuple[float, float]
LEFT, RIGHT, TOP, BOTTOM = 48, 388, 10, 230  # of the plotting area, in a picture of 400 by 272


class Axis:
    def __init__(self, values: list[float], start: float, stop: float) -> None:
        low, high = min(values), max(values)
        margin = 0.05 * (high - low) or 0.05 * abs(high) or 1.0
        self._low, self._span, self._start, self._stop = low - margin, high - low + 2 * margin, start, stop
        marks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low - margin, high + margin)
        self.ticks = [(self(mark), _short(mark)) for mark in marks if low - margin <= mark <= high + margin]

    def __call__(self, value: float) -> float:
        return round(self._start + (value - self._low) / self._span * (self._stop - self._start), 1)


def _short(value: float) -> str:
    unit, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k") if abs(value) >= 1e3 else (1, "")
    return f"{round(value / unit, 10) + 0.0:.5g}{suffix}"


@dataclass
class Series:
    name: str
    colour: int
    line: list[Point] = field(default_factory=list)
    dots: list[Point] = field(default_factory=list)
    label: str = ""  # beside its last mark


@dataclass
class Chart:
    title: str
    across: str
    note: str
    series: list[Series]
    levels: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        points = [point for series in self.series for point in (*series.line, *series.dots)]
        self.x = Axis([x for x, _ in points], LEFT, RIGHT)
        self.y = Axis([*(y for _, y in points), *self.levels.values()], BOTTOM, TOP)


def _mean_curve(runs: list[Record], across: str) -> list[Point]:
    curves = [list(zip(run["curve"][across], run["curve"]["value"], strict=True)) for run in runs]
    moments = zip(*(curve[::-1] for curve in curves), strict=False)  # from the end, which all share
    return [(statistics.fmean(x for x, _ in same), statistics.fmean(y for _, y in same)) for same in moments][
        ::-1
    ]


def arm_charts(summary: Record, plan: Record, runs: list[Record]) -> list[Chart]:
    finished = defaultdict(list)
    for run in runs:
        if run["status"] == "finished":
            finished[run["arm"]].append(run)
    across = next(iter(summary["budget"])).replace("time", "seconds")
    curves, speeds = [], []
    for index, arm in enumerate(summary["arms"]):
        if own := finished[arm.get("runs", arm["name"])]:
            line = _mean_curve(own, across)
            curves.append(Series(arm["name"], index, line, line[-1:]))
            speeds.append(
                Series(
                    arm["name"], index, dots=[(arm["tokens_per_second"], arm["mean"])], label=str(index + 1)
                )
            )
    if not curves:
        return []
    quality = f"Mean {metric_name(summary)}, against the median rate of training."
    return [
        Chart("Learning curves", across.capitalize(), f"Mean {plan['curve']}; colours as above.", curves),
        Chart("Quality against speed", "Tokens a second", quality, speeds, summary["references"]),
    ]


def progression_chart(summary: Record) -> list[Chart]:
    trials = list(enumerate(summary.get("progression", ())))
    scored = sorted(trial["value"] for _, trial in trials if trial["value"] is not None)
    if not scored:
        return []
    # One wild trial would flatten the rest.
    ceiling = max(trials[0][1]["value"] or 0, scored[len(scored) * 9 // 10])
    kept, others, best = Series("Kept", 2), Series("Not kept", 7), Series("Best so far", 0)
    for place, trial in trials:
        if trial["value"] is not None and trial["value"] <= ceiling:
            (kept if trial["decision"] in ("start", "keep") else others).dots.append((place, trial["value"]))
        if trial["best"] is not None:
            best.line += [*((place, y) for _, y in best.line[-1:]), (place, trial["best"])]
    note = "Bits per byte on validation text, kept trials in green. The line is the best, on fresh seeds."
    return [Chart("Progression", "Trials decided", note, [best, others, kept])]


def interval_bars(summary: Record) -> tuple[float, list[Record | None]]:
    """As percentages of a bar: where zero is, and each arm's difference and interval."""
    spans = [arm["interval"] or [arm["difference"] or 0] * 2 for arm in summary["arms"]]
    scale = Axis([0, *(end for span in spans for end in span)], 0, 100)
    return scale(0), [
        None
        if arm["difference"] is None
        else {"at": scale(arm["difference"]), "from": scale(low), "to": scale(high)}
        for arm, (low, high) in zip(summary["arms"], spans, strict=True)
    ]
