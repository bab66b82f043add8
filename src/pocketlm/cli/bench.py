from pathlib import Path
from typing import Annotated, Any

from typer import Option

import pocketlm

from .shared import AsJson, Assignments, Plugins, Threads, TrainDevice, Variations, print_json, print_table

_RATES = {"forward": "forward", "forward_backward": "+ backward", "step": "stepping"}


def _cells(row: dict[str, Any]) -> dict[str, str]:
    varied = list(row)[3 : list(row).index("forward_tokens_per_second")]
    case = [row["mixer"], f"{row['batch_size']}x{row['length']}", *(f"{key}={row[key]}" for key in varied)]
    rates = {
        title: f"{row[f'{key}_tokens_per_second']:,.0f} ({row[f'{key}_spread']:.0%})"
        for key, title in _RATES.items()
    }
    sizes = {"peak MB": f"{row['peak_bytes'] / 1e6:,.1f}", "state B": f"{row['state_bytes']:,}"}
    return {
        "case": " ".join(case),
        **rates,
        "match MSE": f"{row['match_mse']:.0e}",
        **sizes,
        "backend": row["backend"],
    }


def _print_table(rows: list[dict[str, Any]]) -> None:
    cells = [_cells(row) for row in rows]
    print("Tokens a second: the median, and the range as a share of it.")
    print_table(cells)
    for row, shown in zip(rows, cells, strict=True):
        if "profile" in row:
            print(f"\n{shown['case']}, forward and backward:")
            for entry in row["profile"]:
                print(f"  {entry['share']:4.0%}  {entry['milliseconds']:8.2f} ms  {entry['operation']}")


def bench(
    mixer: Annotated[list[str] | None, Option(help="Repeat it for several; all by default.")] = None,
    batch_size: Annotated[list[int] | None, Option(help="Repeat it for several; 8 by default.")] = None,
    length: Annotated[list[int] | None, Option(help="Repeat it for several; 512 by default.")] = None,
    vary: Variations = None,
    assignments: Assignments = None,
    preset: Annotated[str | None, Option(help="Measure this whole model, not a mixer alone.")] = None,
    repeats: Annotated[int, Option(help="Measurements of each rate.")] = 5,
    profile: Annotated[bool, Option("--profile", help="Show where the time goes.")] = False,
    csv: Annotated[Path | None, Option(help="Also write the results to this new file.")] = None,
    threads: Threads = None,
    device: TrainDevice = "auto",
    _plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Measure the mixers' rates, memory and exactness when stepped."""
    from ..config.overrides import parse_assignments, parse_sweeps

    result = pocketlm.bench(
        mixer,
        batch_size=batch_size or 8,
        length=length or 512,
        vary=parse_sweeps(vary or ()),
        set=parse_assignments(assignments or ()),
        preset=preset,
        repeats=repeats,
        profile=profile,
        csv=csv,
        threads=threads,
        device=device,
        progress=True,
    )
    if as_json:
        print_json(result)
    else:
        _print_table(result["cases"])
