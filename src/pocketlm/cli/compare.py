import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pocketlm

from . import shared

RESUME = "Finished runs are kept: repeat the command to go on."


def print_comparison(result: dict[str, Any]) -> None:
    from ..lab import wording

    if result["arms"]:
        print(wording.protocol(result), end="\n\n")
        shared.print_table(wording.arm_rows(result))
        print("", wording.references(result), wording.answer(result), sep="\n")
        for caveat in result["caveats"]:
            print("Caveat:", caveat)
    print(f"For charts and tables: pocketlm report {shlex.quote(result['out'])}")


def compare(
    out: Annotated[Path, Option(help="The experiment's folder; the same command resumes it.")],
    data: Annotated[
        list[Path] | None, Argument(metavar="[STUDY.toml] [DATA...]", help="A study file, text, or both.")
    ] = None,
    mixer: Annotated[list[str] | None, Option(help="An arm's pattern; the first is the baseline.")] = None,
    arm: Annotated[
        list[str] | None, Option(metavar="'KEY=VALUE ...'", help="An arm's settings; '' for the defaults.")
    ] = None,
    vary: shared.Variations = None,
    task: Annotated[str | None, Option(help="Compare on this task instead of text.")] = None,
    task_option: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Such as length=256.")] = None,
    valid: shared.Valid = None,
    seeds: Annotated[int | None, Option(help="Runs of each arm; 5 by default.")] = None,
    time: shared.RunSeconds = None,
    steps: shared.Steps = None,
    tokens: shared.Tokens = None,
    match_parameters: Annotated[
        bool | None, Option("--match-parameters", help="Resize arms to the first one's parameter count.")
    ] = None,
    preset: shared.Preset = None,
    ternary: shared.Ternary = None,
    tokenizer: shared.Tokenizer = None,
    context: shared.Context = None,
    config: shared.ConfigFile = None,
    assignments: shared.Assignments = None,
    title: Annotated[str | None, Option(help="For the report.")] = None,
    question: Annotated[str | None, Option(help="For the report.")] = None,
    keep_models: Annotated[
        bool, Option("--keep-models", help="Save each run's model in its folder.")
    ] = False,
    threads: shared.Threads = None,
    device: shared.TrainDevice = "auto",
    text_field: Annotated[str | None, Option(help="The field of a JSONL record that holds the text.")] = None,
    encoding: shared.Encoding = None,
    _plugins: shared.Plugins = None,
    as_json: shared.AsJson = False,
) -> None:
    """Find out whether a difference between settings is real."""
    from ..config.overrides import parse_assignments, parse_sweeps

    with shared.announcing_interrupt(RESUME):
        result = pocketlm.compare(
            data,
            out,
            mixer=mixer,
            arms={text.strip(): parse_assignments(text.split()) for text in arm or ()},
            vary=parse_sweeps(vary or ()),
            task=task,
            task_options=parse_assignments(task_option or ()),
            valid=valid,
            seeds=seeds,
            time=time,
            steps=steps,
            tokens=tokens,
            match_parameters=match_parameters,
            preset=preset,
            ternary=ternary,
            tokenizer=tokenizer,
            context=context,
            config=config,
            set=parse_assignments(assignments or ()),
            title=title,
            question=question,
            keep_models=keep_models,
            threads=threads,
            device=device,
            text_field=text_field,
            encoding=encoding,
            progress=True,
        )
    (shared.print_json if as_json else print_comparison)(result)
