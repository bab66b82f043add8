from pathlib import Path
from typing import Annotated

from typer import Option

import pocketlm

from .shared import AsJson, ModelPath, print_fields, print_json, print_table


def inspect(
    model: ModelPath,
    text: Annotated[Path | None, Option(help="Text to measure H4 layers on.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check a model, and show its shape and how it was trained."""
    result = pocketlm.inspect(model, text)
    if as_json:
        print_json(result)
        return
    config, run = result["config"], result["run"] or {}
    fields = {key: result[key] for key in ("path", "format", "bytes", "parameters", "tokenizer")}
    fields |= {
        key: config[key] for key in ("vocab_size", "context", "width", "feed_forward_width", "ternary")
    }
    fields["layers"] = ", ".join(result["layers"])
    for mixer, settings in config["mixer_settings"].items():
        fields[mixer] = " ".join(f"{key}={value}" for key, value in settings.items())
    if run:
        outcome = run.get("result", {})
        fields["run"] = run.get("status")
        fields |= {key: outcome[key] for key in ("steps", "train_seconds", "bits_per_byte") if key in outcome}
    print_fields(fields)
    if readings := result["diagnostics"]:
        print()
        print_table(
            [
                {"Diagnostic": name, "Value": f"{r['value']:.3f}", "Chance": f"{r['chance']:.3f}"}
                for name, r in readings.items()
            ]
        )
