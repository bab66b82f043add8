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
    )
    report(
        {key: value for key, value in result.items() if as_json or (key != "settings" and value is not None)},
        as_json,
    )
