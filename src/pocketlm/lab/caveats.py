"""Reasons to doubt a result, read from its runs."""

from collections import defaultdict
from collections.abc import Iterator

from .record import Record

MEMORISED = 0.5  # of the scored text also in training
_NOTABLE_OVERLAP = 0.05
_UNEVEN = 1.25
_MANY_EPOCHS = 30


def _ratio(values: list[float]) -> float:
    return max(values) / min(values) if values else 1.0


def _about_the_text(summary: Record, finished: list[Record]) -> Iterator[str]:
    share = summary["overlap"] or 0
    if share >= MEMORISED:
        yield (
            f"Memorised: {share:.0%} of the scored text also occurs in training, "
            "so these figures measure recall of that text, not prediction of new text."
        )
    elif share >= _NOTABLE_OVERLAP:
        yield f"{share:.0%} of the scored text also occurs in training, which flatters every figure."
    means = [arm["mean"] for arm in summary["arms"] if arm["mean"] is not None]
    for name, reference in summary["references"].items():
        if means and (min(means) >= reference if summary["lower_is_better"] else max(means) <= reference):
            yield f"No arm beats {name} ({reference:.4g}); the ranking may change with a larger budget."
    at_chance = {
        run["arm"]
        for run in finished
        if run["scores"].get("perplexity", 0) > 0.99 * run["settings"]["vocab_size"]
    }
    if at_chance:
        yield f"Runs of {'; '.join(sorted(at_chance))} are no better than chance: check the learning rate."
    if (epochs := max((run["result"]["epochs"] for run in finished), default=0)) > _MANY_EPOCHS:
        yield f"Runs made up to {epochs:.0f} passes over the data, so overfitting may decide the ranking."


def _about_fairness(summary: Record, plan: Record, finished: list[Record]) -> Iterator[str]:
    arms = [arm for arm in summary["arms"] if arm["mean"] is not None]
    sizes = _ratio([arm["parameters"] for arm in arms])
    limit = 1.02 if plan["asked"].get("match_parameters") else _UNEVEN
    if sizes > limit and plan["kind"] == "comparison" and "time" not in plan["budget"]:
        yield f"Arms differ {sizes:.2f}-fold in parameters, which this budget does not charge for."
    if "steps" in plan["budget"] and (ratio := _ratio([arm["tokens"] for arm in arms])) > 1.02:
        yield f"Arms differ {ratio:.2f}-fold in the tokens they saw; a budget of tokens evens that."
    for arm in plan["arms"] if plan["asked"].get("match_parameters") else ():
        if (width := arm["resolved"]["width"]) != plan["arms"][0]["resolved"]["width"]:
            yield f"At matched parameters, {arm['name']} has width {width}."
    rates = defaultdict(list)
    for run in finished:
        rates[run["arm"]].append(run["result"]["tokens_per_second"])
    if (spread := max(map(_ratio, rates.values()), default=1)) > _UNEVEN:
        harm = "the scores too, as the budget is time" if "time" in plan["budget"] else "the speeds"
        yield f"One arm's speed varied {spread:.2f}-fold between runs, which blurs {harm}."


def caveats(summary: Record, plan: Record, runs: list[Record]) -> list[str]:
    finished = [run for run in runs if run["status"] == "finished"]
    found = list(_about_the_text(summary, finished))
    if not summary["complete"]:
        found.append("It is unfinished: repeat its command to go on.")
    elif summary["seeds"] == 1:
        found.append("One seed cannot tell a gain from noise, so there is no verdict.")
    for arm in summary["arms"]:
        if arm["errors"]:
            found.append(f"{arm['name']} failed on {len(arm['errors'])} of its runs: {arm['errors'][0]}.")
    found += _about_fairness(summary, plan, finished)
    for keys, what in ((("code", "plugins", "versions"), "versions of the code"), (("machine",), "machines")):
        if len({str([run["provenance"][key] for key in keys]) for run in runs}) > 1:
            found.append(f"The runs come from different {what}.")
    if (
        len(
            setups := {
                f"{run['result']['backend']} on {run['result']['threads']} threads" for run in finished
            }
        )
        > 1
    ):
        found.append(f"The runs used different set-ups: {', '.join(sorted(setups))}.")
    return found
