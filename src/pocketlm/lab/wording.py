"""A summary in words and in rows, for the terminal, the pages and the tables alike."""

from collections import Counter
from pathlib import PurePath

from .record import Record
from .study import spelled

_METRICS = {"bits_per_byte": "bits per byte", "mse": "mean squared error"}


def figure(value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:{sign}.4f}" if value == 0 or 1e-4 <= abs(value) < 100 else f"{value:{sign}.2g}"


def metric_name(summary: Record) -> str:
    return str(_METRICS.get(summary["metric"], summary["metric"]))


def assignments(settings: Record) -> str:
    return " ".join(f"{key}={spelled(value)}" for key, value in settings.items())


def protocol(summary: Record) -> str:
    ((unit, amount),) = summary["budget"].items()
    budget = f"{amount:g} s" if unit == "time" else f"{amount:,} {unit}"
    where = (
        "fresh examples"
        if summary["overlap"] is None
        else f"{summary['split'].replace('valid', 'validation')} text"
    )
    done = min((len(arm["values"]) for arm in summary["arms"]), default=0)
    seeds = "one seed" if summary["seeds"] == 1 else f"mean of {summary['seeds']} seeds"
    seeds = seeds if done >= summary["seeds"] else f"with {done} of {summary['seeds']} seeds done"
    direction = "lower" if summary["lower_is_better"] else "higher"
    return f"{metric_name(summary).capitalize()} on {where} after {budget}, {seeds}; {direction} is better."


def references(summary: Record) -> str:
    parts = [f"{name}: {figure(value)}." for name, value in summary["references"].items()]
    if summary["overlap"] is not None:
        parts.append(f"Scored text that also occurs in training: {summary['overlap']:.1%}.")
    return " ".join(part[0].upper() + part[1:] for part in parts)


def arm_rows(summary: Record) -> list[dict[str, str]]:
    def amount(value: float | None, unit: float = 1, digits: int = 0) -> str:
        return "-" if value is None else f"{value / unit:,.{digits}f}"

    rows = []
    for arm in summary["arms"]:
        compared = arm["verdict"] != "baseline"
        rows.append(
            {
                "Arm": arm["name"],
                "Mean": figure(arm["mean"]),
                "Difference": figure(arm["difference"], "+") if compared else "-",
                "95% interval": " to ".join(figure(end, "+") for end in arm["interval"])
                if compared and arm["interval"]
                else "-",
                "Tokens/s": amount(arm["tokens_per_second"]),
                "Memory MB": amount(arm["memory_bytes"], 1e6),
                "Parameters": amount(arm["parameters"]),
                "Size MB": amount(arm["model_bytes"], 1e6, 2),
                "Verdict": arm["verdict"] + (f", {len(arm['errors'])} failed" if arm["errors"] else ""),
            }
        )
    return rows


def diagnostic_rows(summary: Record) -> list[dict[str, str]]:
    """Each value with its chance level in brackets. Single matrices are left to the CSV table."""
    arms = [arm for arm in summary["arms"] if arm["diagnostics"]]
    names = dict.fromkeys(name for arm in arms for name in arm["diagnostics"] if " in " not in name)

    def cell(reading: Record | None) -> str:
        return f"{reading['value']:.3f} ({reading['chance']:.3f})" if reading else "-"

    return [
        {"Arm": arm["name"]} | {name.capitalize(): cell(arm["diagnostics"].get(name)) for name in names}
        for arm in arms
    ]


def trial_rows(summary: Record) -> list[dict[str, str]]:
    return [
        {
            "Trial": str(trial["number"]),
            "Score": figure(trial["value"]),
            "Best, on fresh seeds": figure(trial["best"]),
            "Decision": trial["decision"],
            "Change": "; ".join(
                filter(None, (trial["description"], assignments(trial["changes"]), trial["error"]))
            ),
        }
        for trial in summary["progression"]
    ]


def _named(summary: Record, verdict: str) -> list[str]:
    def fate(arm: Record) -> str:
        return "failed" if arm["errors"] and arm["verdict"] == "inconclusive" else arm["verdict"]

    return [arm["name"] for arm in summary["arms"] if fate(arm) == verdict]


def outcome(summary: Record) -> str:
    better, worse = _named(summary, "better"), _named(summary, "worse")
    return "mixed" if better and worse else "positive" if better else "negative" if worse else "inconclusive"


def answer(summary: Record) -> str:
    if not any(arm["values"] for arm in summary["arms"]):
        return "No result yet."
    if len(summary["arms"]) == 1:
        return "No change to the start held on fresh seeds."
    first, sentences = summary["arms"][0]["name"], []
    for verdict, opening in (
        ("better", "Better than"),
        ("worse", "Worse than"),
        ("inconclusive", "Not told apart from"),
        ("failed", "Failed, so not compared with"),
    ):
        if names := _named(summary, verdict):
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            sentences.append(f"{opening} {first}: {'; '.join(names[:4])}{more}.")
    return " ".join(["The scored text is memorised."] * summary["memorised"] + sentences)


def source_name(plan: Record) -> str:
    """Without folders, which a published page should not give away."""
    source = plan["source"]
    names = [source.get("task"), *(PurePath(path).name for path in source["data"])]
    return f"Data: {', '.join(filter(None, names))} (hash {plan['fingerprint'][:12]})."


def origins(runs: list[Record]) -> list[str]:
    def described(run: Record) -> str:
        origin, result = run["provenance"], run.get("result")
        versions = ", ".join(
            f"{name} {version}" for name, version in (origin["versions"] | origin["plugins"]).items()
        )
        commit = origin["commit"] and f"commit {origin['commit'][:12]}" + " with changes" * origin["dirty"]
        backend = result and f"{result['backend']} on {result['threads']} threads"
        return "; ".join(
            filter(None, (origin["machine"], backend, versions, f"source {origin['code']}", commit))
        )

    return [f"{count} runs: {origin}." for origin, count in Counter(map(described, runs)).items()]
