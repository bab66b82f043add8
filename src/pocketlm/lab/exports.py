"""A report's pages as rows for CSV, and as Markdown."""

from ..formats.tables import markdown_table, markdown_text
from . import wording
from .record import Record

_ARM_KEYS = ("mean", "deviation", "difference")
_COST_KEYS = ("tokens_per_second", "memory_bytes", "model_bytes", "parameters", "steps", "tokens")


def _rounded(row: Record) -> Record:
    return {key: float(f"{value:.6g}") if isinstance(value, float) else value for key, value in row.items()}


def _arm_row(arm: Record, metric: str) -> Record:
    low, high = arm["interval"] or (None, None)
    row = {"arm": arm["name"], "metric": metric} | {key: arm[key] for key in _ARM_KEYS}
    row |= {
        "low": low,
        "high": high,
        "verdict": arm["verdict"],
        "runs": len(arm["values"]),
        "failed": len(arm["errors"]),
    }
    return row | {key: arm[key] for key in _COST_KEYS} | {"settings": wording.assignments(arm["differs"])}


def _run_row(run: Record, metric: str) -> Record:
    result, scores = run.get("result", {}), run.get("scores", {})
    extras = {key: scores[key] for key in ("train_loss", "bits_per_byte_carrying_nothing") if key in scores}
    row = {key: run[key] for key in ("arm", "seed", "split", "status")} | {metric: result.get("value")}
    return (
        row
        | {key: result.get(key) for key in (*_COST_KEYS, "train_seconds")}
        | extras
        | {"error": run.get("error")}
    )


def _trial_row(trial: Record) -> Record:
    return {key: value for key, value in trial.items() if key != "pairs"} | {
        "changes": wording.assignments(trial["changes"])
    }


def tables(page: Record) -> dict[str, list[Record]]:
    if not (summary := page["summary"]):
        return {}
    found = {
        "arms": [_arm_row(arm, summary["metric"]) for arm in summary["arms"]],
        "runs": [_run_row(run, summary["metric"]) for run in page["runs"]],
        "diagnostics": [
            {"arm": arm["name"], "diagnostic": name} | reading
            for arm in summary["arms"]
            for name, reading in arm["diagnostics"].items()
        ],
        "trials": [_trial_row(trial) for trial in summary.get("progression", ())],
    }
    return {name: [_rounded(row) for row in rows] for name, rows in found.items() if rows}


def page_markdown(page: Record) -> str:
    parts = [f"# {markdown_text(page['title'])}"]
    parts += [
        f"**{label}** {markdown_text(page[key])}"
        for key, label in (("question", "Question:"), ("answer", "Answer:"))
        if page[key]
    ]
    if summary := page["summary"]:
        parts += [
            wording.protocol(summary),
            markdown_table(wording.arm_rows(summary)),
            wording.references(summary),
        ]
        if diagnostics := wording.diagnostic_rows(summary):
            parts += ["Diagnostics, with their chance levels in brackets:", markdown_table(diagnostics)]
        parts += [markdown_table(wording.trial_rows(summary))] if summary["kind"] == "sweep" else []
    parts.append("\n".join(f"- Caveat: {markdown_text(caveat)}" for caveat in page["caveats"]))
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def index_markdown(pages: list[Record]) -> str:
    keys = ("title", "question", "status", "outcome", "answer")
    return markdown_table([{key.capitalize(): page[key] for key in keys} for page in pages])
