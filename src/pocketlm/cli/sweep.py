import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pocketlm

from . import shared
from .compare import RESUME, print_comparison


def _print_sweep(result: dict[str, Any]) -> None:
    from ..lab.wording import trial_rows

    shared.print_table([row for row in trial_rows(result) if row["Decision"] in ("start", "keep")])
    print()
    if shares := [f"{key} {share:.0%}" for key, share in result["importance"].items() if share]:
        print("Variance explained by:", ", ".join(shares))
    print_comparison(result)
    print(f"To use them: pocketlm train DATA --out MODEL --config {shlex.quote(result['config'])}")


def sweep(
    data: shared.Data,
    out: Annotated[Path, Option(help="The sweep's folder; the same command resumes it, or joins it.")],
    trials: Annotated[int, Option(help="Optuna's proposals, over all workers.")] = 30,
    space: Annotated[Path | None, Option(help="A TOML file of the settings to search.")] = None,
    fix: Annotated[
        list[str] | None, Option(metavar="KEY", help="Leave this setting out of the search.")
    ] = None,
    valid: shared.Valid = None,
    time: shared.RunSeconds = None,
    steps: shared.Steps = None,
    tokens: shared.Tokens = None,
    preset: shared.Preset = None,
    mixer: shared.Mixer = None,
    ternary: shared.Ternary = None,
    tokenizer: shared.Tokenizer = None,
    context: shared.Context = None,
    config: shared.ConfigFile = None,
    assignments: shared.Assignments = None,
    seed: shared.Seed = None,
    threads: shared.Threads = None,
    device: shared.TrainDevice = "auto",
    text_field: shared.TextField = "text",
    encoding: shared.Encoding = None,
    _plugins: shared.Plugins = None,
    as_json: shared.AsJson = False,
) -> None:
    """Search for better settings, starting from the ones you give."""
    from ..config.overrides import parse_assignments

    with shared.announcing_interrupt(RESUME):
        result = pocketlm.sweep(
            data,
            out,
            trials=trials,
            space=space,
            fix=fix or (),
            valid=valid,
            time=time,
            steps=steps,
            tokens=tokens,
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
            text_field=text_field,
            encoding=encoding,
            progress=True,
        )
    (shared.print_json if as_json else _print_sweep)(result)


def trial(
    folder: Annotated[Path, Argument(metavar="DIR", help="A sweep's folder.")],
    description: Annotated[str, Argument(help="The idea, for the log.")],
    assignments: shared.Assignments = None,
    mixer: shared.Mixer = None,
    threads: shared.Threads = None,
    device: shared.TrainDevice = "auto",
    _plugins: shared.Plugins = None,
    as_json: shared.AsJson = False,
) -> None:
    """Try a change of your own on a sweep's best settings, under its rules."""
    from ..config.overrides import parse_assignments

    changes = parse_assignments(assignments or ())
    with shared.announcing_interrupt("Repeat the sweep's command to finish this trial."):
        result = pocketlm.trial(
            folder, description, set=changes, mixer=mixer, threads=threads, device=device, progress=True
        )
    shown = {key: value for key, value in result.items() if key != "fresh_seeds" and value is not None}
    shared.report(result if as_json else shown, as_json)
