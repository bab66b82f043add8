from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pocketlm

from .search import Questions
from .shared import AsJson, Assignments, Mixer, Seed, Steps, Ternary, Threads, TrainDevice, report


def train_stage(
    stage: Annotated[str, Argument(help="embedder, reranker or reader.")],
    data: Questions,
    out: Annotated[Path, Option(help="The model's folder.")],
    init: Annotated[Path | None, Option(help="A language model to start from.")] = None,
    time: Annotated[float | None, Option(help="Seconds of training; 60 if no budget is given.")] = None,
    steps: Steps = None,
    mixer: Mixer = None,
    ternary: Ternary = None,
    spheres: Annotated[int, Option(help="An embedder's unit spheres, of 4 dimensions each.")] = 32,
    temperature: Annotated[float, Option(help="Of an embedder's InfoNCE loss.")] = 0.1,
    assignments: Assignments = None,
    seed: Seed = None,
    threads: Threads = None,
    device: TrainDevice = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the model in --out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model of your own for search or answers."""
    from ..config.overrides import parse_assignments

    result = pocketlm.train_stage(
        stage,
        data,
        out,
        init=init,
        time=time,
        steps=steps,
        mixer=mixer,
        ternary=ternary,
        spheres=spheres,
        temperature=temperature,
        set=parse_assignments(assignments or ()),
        seed=seed,
        threads=threads,
        device=device,
        overwrite=overwrite,
        progress=True,
    )
    report(result, as_json)
