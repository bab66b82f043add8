from pathlib import Path
from typing import Annotated

from typer import Option

import pocketlm

from .shared import (
    AsJson,
    Assignments,
    ConfigFile,
    Context,
    Data,
    Encoding,
    Mixer,
    Plugins,
    Preset,
    Seed,
    Steps,
    Ternary,
    TextField,
    Threads,
    Tokenizer,
    TrainDevice,
    Valid,
    announcing_interrupt,
    report,
)


def train(
    data: Data,
    out: Annotated[Path, Option(help="The folder to write the model to.")],
    valid: Valid = None,
    time: Annotated[float | None, Option(help="Seconds of training; 60 if no budget is given.")] = None,
    steps: Steps = None,
    preset: Preset = None,
    mixer: Mixer = None,
    ternary: Ternary = None,
    tokenizer: Tokenizer = None,
    context: Context = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    seed: Seed = None,
    threads: Threads = None,
    device: TrainDevice = "auto",
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    init: Annotated[Path | None, Option(help="Start from this model's weights and tokenizer.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the model in --out.")] = False,
    text_field: TextField = "text",
    encoding: Encoding = None,
    _plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Train a model on your text."""
    from ..config.overrides import parse_assignments

    with announcing_interrupt():
        result = pocketlm.train(
            data,
            out,
            valid=valid,
            time=time,
            steps=steps,
            preset=preset,
            mixer=mixer,
            ternary=ternary,
            tokenizer=tokenizer,
            context=context,
            config=config,
            set=parse_assignments(assignments or ()),
            seed=seed,
            threads=threads,
            device=device,
            resume=resume,
            init=init,
            overwrite=overwrite,
            text_field=text_field,
            encoding=encoding,
            progress=True,
        )
    if not result.get("rank"):
        report(result, as_json)
