from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pocketlm

from .shared import (
    AsJson,
    Assignments,
    ConfigFile,
    Encoding,
    Mixer,
    Plugins,
    Preset,
    Seed,
    Steps,
    Ternary,
    Threads,
    TrainDevice,
    print_table,
    printable,
    report,
)

_NAMES = "increment, previous, selective-copying, induction, permuted-mnist or forecast."


def task(
    name: Annotated[str, Argument(help=_NAMES)],
    mixer: Mixer = None,
    time: Annotated[float | None, Option(help="Seconds of training; 30 if no budget is given.")] = None,
    steps: Steps = None,
    data: Annotated[Path | None, Option(help="MNIST's folder of IDX files, or a CSV to forecast.")] = None,
    length: Annotated[int | None, Option(help="Steps in a sequence.")] = None,
    classes: Annotated[int | None, Option(help="Distinct answers of a token task.")] = None,
    items: Annotated[int | None, Option(help="Items to copy, or pairs to recall.")] = None,
    curriculum: Annotated[bool, Option("--curriculum", help="Start with short sequences.")] = False,
    size: Annotated[str | None, Option(help="Of the sinusoids: simple, moderate or long.")] = None,
    column: Annotated[list[str] | None, Option(help="Forecast only this one; may be repeated.")] = None,
    ahead: Annotated[int | None, Option(help="Rows to forecast past the end of the CSV.")] = None,
    out: Annotated[Path | None, Option(help="A CSV to write those rows to.")] = None,
    plot: Annotated[Path | None, Option(help="The PNG to write; a new task-NAME.png by default.")] = None,
    no_plot: Annotated[bool, Option("--no-plot", help="Write no picture.")] = False,
    preset: Preset = None,
    ternary: Ternary = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    seed: Seed = None,
    threads: Threads = None,
    device: TrainDevice = "auto",
    encoding: Encoding = None,
    _plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Train on a recall, image or forecasting task, and score fresh examples."""
    from ..config.overrides import parse_assignments

    result = pocketlm.task(
        name,
        mixer=mixer,
        time=time,
        steps=steps,
        data=data,
        curriculum=curriculum,
        size=size,
        preset=preset,
        ternary=ternary,
        config=config,
        set=parse_assignments(assignments or ()),
        seed=seed,
        threads=threads,
        device=device,
        encoding=encoding,
        plot=not no_plot and (plot or True),
        progress=True,
        length=length,
        classes=classes,
        items=items,
        column=column or None,
        ahead=ahead,
        out=out,
    )
    brief = {k: v for k, v in result.items() if k not in ("settings", "forecast") and v is not None}
    report(result if as_json else brief, as_json)
    if "forecast" in result and not as_json and not out:
        print()
        print_table(
            [
                {"steps ahead": str(step)} | {printable(name): f"{value:.6g}" for name, value in row.items()}
                for step, row in enumerate(result["forecast"], 1)
            ]
        )
