import pocketlm

from .shared import AsJson, ModelPath, print_fields, print_json


def inspect(model: ModelPath, as_json: AsJson = False) -> None:
    """Check a model, and show its shape and how it was trained."""
    result = pocketlm.inspect(model)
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
