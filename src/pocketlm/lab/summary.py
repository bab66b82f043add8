"""An experiment's figures, computed from its runs whenever they are asked for."""

import statistics
from collections import defaultdict

from .caveats import MEMORISED, caveats
from .record import Experiment, Record, value_of
from .trials import BEST, FRESH_SEEDS, arm_of, incumbent, read_conclusion, read_trials
from .verdicts import Difference, paired_difference

_COSTS = (
    "tokens_per_second",
    "memory_bytes",
    "model_bytes",
    "parameters",
    "steps",
    "tokens",
    "train_seconds",
)
_TRIAL_KEYS = ("number", "description", "changes", "value", "decision", "pairs", "error")


def _differing(settings: list[Record]) -> list[Record]:
    keys = dict.fromkeys(key for own in settings for key in own)
    varied = [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]
    return [{key: own[key] for key in varied if key in own} for own in settings]


def _mean_diagnostics(runs: list[Record]) -> Record:
    readings = [run["diagnostics"] for run in runs if run.get("diagnostics")]
    return {
        name: {
            key: statistics.fmean(reading[name][key] for reading in readings) for key in ("value", "chance")
        }
        for name in (readings[0] if readings else ())
    }


def _arm_summaries(arms: list[Record], runs: list[Record], lower_is_better: bool) -> list[Record]:
    by_arm: dict[str, dict[int, Record]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: run["replicate"]):
        by_arm[run["arm"]][run["replicate"]] = run
    values = [{seed: value_of(run) for seed, run in by_arm[arm["name"]].items()} for arm in arms]
    summaries = []
    for arm, own, differs in zip(arms, values, _differing([arm["settings"] for arm in arms]), strict=True):
        results = [run["result"] for run in by_arm[arm["name"]].values() if run["status"] == "finished"]
        scores = [result["value"] for result in results]
        difference = (
            Difference(0.0, (0.0, 0.0) if len(scores) > 1 else None, "baseline")
            if arm is arms[0]
            else paired_difference(values[0], own, len(arms) - 1, lower_is_better)
        )
        summaries.append(
            {
                "name": arm["name"],
                "mean": statistics.fmean(scores) if scores else None,
                "deviation": statistics.stdev(scores) if len(scores) > 1 else None,
                "difference": difference.mean,
                "interval": difference.interval and list(difference.interval),
                "verdict": difference.verdict,
                "values": list(own.values()),
                **{key: statistics.median(r[key] for r in results) if results else None for key in _COSTS},
                "errors": [run["error"] for run in by_arm[arm["name"]].values() if "error" in run],
                "differs": differs,
                "diagnostics": _mean_diagnostics(list(by_arm[arm["name"]].values())),
            }
        )
    return summaries


def _compared(plan: Record, arms: list[Record], runs: list[Record], seeds: int, split: str) -> Record:
    lower_is_better, share = plan["metric"] != "accuracy", plan[split].get("overlap")
    summaries = _arm_summaries(arms, runs, lower_is_better)
    return {
        "kind": plan["kind"],
        "metric": plan["metric"],
        "lower_is_better": lower_is_better,
        "split": split,
        "budget": plan["budget"],
        "seeds": seeds,
        "complete": bool(arms) and all(len(arm["values"]) >= seeds for arm in summaries),
        "arms": summaries,
        "references": plan[split]["references"],
        "overlap": share,
        "memorised": share is not None and share >= MEMORISED,
    }


def _progression(decided: list[Record]) -> list[Record]:
    rows, best = [], None
    for trial in decided:
        best = trial.get("held", best)
        proposer = (
            "optuna" if trial["optuna_number"] is not None else "manual" if trial["number"] else "start"
        )
        rows.append({key: trial[key] for key in _TRIAL_KEYS} | {"proposer": proposer, "best": best})
    return rows


def _swept(experiment: Experiment, plan: Record, runs: list[Record]) -> Record:
    decided, conclusion = read_trials(experiment), read_conclusion(experiment)
    winner = incumbent(decided) if decided else None
    concluded = winner and conclusion and conclusion["winner"] == winner["number"]
    ends = {trial["number"]: trial for trial in (decided[0], winner)} if winner and concluded else {}
    arms = [arm_of(trial, "test") for trial in ends.values()]
    summary = _compared(plan, arms, runs, FRESH_SEEDS, "test")
    summary["complete"] &= len(decided) == len(read_trials(experiment, "proposed"))
    for arm, number in zip(summary["arms"], ends, strict=True):
        arm |= {"runs": arm["name"], "name": f"trial {number}" if number else "start"}
    shown = [run for run in runs if run["arm"] in {arm["name"] for arm in arms}]
    summary["caveats"] = caveats(summary, plan, shown)
    if (tested := len({run["arm"] for run in runs if run["split"] == "test"}) - 1) > 1:
        summary["caveats"].append(
            f"{tested} winners have been scored on the test text, so it is no longer unseen."
        )
    return summary | {
        "winner": winner and winner["number"],
        "bits_per_byte": summary["arms"][-1]["mean"] if arms else None,
        "settings": winner and winner["settings"],
        "config": str(experiment.path / BEST),
        "progression": _progression(decided),
        "importance": conclusion["importance"] if conclusion else {},
    }


def summarise(experiment: Experiment, plan: Record, runs: list[Record]) -> Record:
    if plan["kind"] == "sweep":
        summary = _swept(experiment, plan, runs)
    else:
        summary = _compared(plan, plan["arms"], runs, plan["seeds"], "valid")
        summary["caveats"] = caveats(summary, plan, runs)
    return {"out": str(experiment.path)} | summary
