"""Draw docs/mixers.png from the results of the study `mixers`."""

import csv
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

HERE = Path(__file__).parent
BUDGETS = {"time": ("5 seconds", "C0", -0.16), "steps": ("200 steps", "C1", 0.16)}


def scores(budget):
    found = defaultdict(list)
    for run in csv.DictReader((HERE / "results" / f"mixers-{budget}.runs.csv").read_text().splitlines()):
        found[run["arm"]].append(float(run["bits_per_byte"]))
    return found


def main():
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes, timed = figure.subplots(), scores("time")
    names = sorted(timed, key=lambda name: np.mean(timed[name]))
    for budget, (label, colour, offset) in BUDGETS.items():
        points = [(value, row + offset) for row, name in enumerate(names) for value in scores(budget)[name]]
        axes.scatter(*zip(*points, strict=True), 18, colour, alpha=0.7, linewidths=0, label=label)
    floor = re.search(r"Kneser-Ney: (\d\.\d+)", (HERE / "results" / "mixers-time.md").read_text())
    axes.axvline(float(floor[1]), color="0.4", linestyle="--", linewidth=1, label="Kneser-Ney n-grams")
    axes.set_yticks(range(len(names)), [name.replace("variant=", "") for name in names])
    axes.set(
        xlabel="Bits per byte on held-out Tiny Shakespeare (lower is better)", ylim=(len(names) - 0.5, -0.5)
    )
    axes.set_title("Each mixer after a few seconds on two cores; a dot is a seed", loc="left")
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(HERE.parent / "docs" / "mixers.png", dpi=110)


if __name__ == "__main__":
    main()
