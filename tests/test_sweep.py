import itertools
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import TINY, prose
from test_cli import command, result_of

import pocketlm
from pocketlm.lab.record import Experiment
from pocketlm.lab.search import Search
from pocketlm.lab.space import distribution
from pocketlm.lab.text_problem import TextProblem
from pocketlm.lab.trials import incumbent, read_trials

SPACE = {"dropout": {"low": 0.0, "high": 0.9}, "cooldown": [0.5, 1.0]}


class Simulated:
    """A worker whose score is a function of the settings."""

    def __init__(self, score):
        self.score, self.calls = score, []

    def call(self, *_):
        pass

    def run(self, settings, split, _folder, _advance):
        value = self.score(settings)
        self.calls.append((split, settings))
        outcome = {"status": "diverged", "error": "no"} if value is None else {"status": "finished"}
        return outcome | {"seed": settings["seed"], "result": {"value": value}}


def ignore(*_):
    pass


def searched(folder, score, trials):
    worker, plan = Simulated(score), {"asked": {"start": {"dropout": 0.9}}, "space": SPACE}
    search = Search(Experiment(folder), plan | {"automatic": {"muon": {}}}, worker)
    search.begin(ignore)
    search.search(trials, ignore)
    return search, worker, read_trials(Experiment(folder))


def test_it_finds_the_setting_that_matters_and_steers_past_failures(tmp_path):
    search, worker, trials = searched(
        tmp_path, lambda s: None if s["dropout"] > 0.7 else abs(s["dropout"] - 0.3), 25
    )
    assert incumbent(trials)["given"]["dropout"] == pytest.approx(0.3, abs=0.03)
    assert "diverged" in [trial["decision"] for trial in trials]
    assert all(split == "valid" for split, _ in worker.calls)
    assert next(iter(search._proposer.importance(trials))) == "dropout"


def test_a_gain_on_the_search_seed_alone_is_not_kept(tmp_path):
    _, worker, trials = searched(tmp_path, lambda s: s["dropout"] if s["seed"] == 0 else 1 - s["dropout"], 6)
    assert [trial["decision"] for trial in trials] == ["start", *["did not hold"] * 6]
    fresh = [settings["seed"] for _, settings in worker.calls if settings["seed"]]
    assert fresh[::2] == fresh[1::2] and len(set(fresh)) == 6


def test_noise_is_seldom_kept(tmp_path):
    random = np.random.default_rng(0)
    _, _, trials = searched(
        tmp_path, lambda _: random.normal() + 3 * (len(list(tmp_path.glob("runs/*"))) == 0), 40
    )
    decisions = [trial["decision"] for trial in trials]
    assert decisions.count("did not hold") > 5 * decisions.count("keep")


@pytest.mark.parametrize("runs", [0, 1, 3, 9])
def test_an_interrupted_trial_is_finished_without_repeating_a_run(tmp_path, runs):
    count = itertools.count()

    def interrupted(settings):
        if next(count) == runs:
            raise KeyboardInterrupt
        return settings["dropout"]

    with pytest.raises(KeyboardInterrupt):
        searched(tmp_path, interrupted, 5)
    _, worker, trials = searched(tmp_path, lambda settings: settings["dropout"], 5)
    assert [trial["number"] for trial in trials] == list(range(6))
    assert runs + len(worker.calls) == len(Experiment(tmp_path).runs())


def test_workers_share_the_trials_and_each_change_faces_the_latest_best(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        workers = [
            w for _, w, _ in pool.map(lambda _: searched(tmp_path, lambda s: s["dropout"], 12), range(3))
        ]
    trials = read_trials(Experiment(tmp_path))
    kept = [trial for trial in trials if trial["decision"] in ("start", "keep")]
    assert len({trial["given"]["dropout"] for trial in trials}) == len(trials) == 13
    assert [trial["against"] for trial in kept[1:]] == [trial["number"] for trial in kept[:-1]]
    assert sum(len(worker.calls) for worker in workers) == len(Experiment(tmp_path).runs())


@pytest.mark.parametrize(
    "entry", [3, [], {"low": 1}, {"low": 2, "high": 1}, {"low": 0.0, "high": 1.0, "log": True}]
)
def test_a_bad_space_is_refused(entry):
    with pytest.raises(pocketlm.PocketError, match="the space's width"):
        distribution("width", entry)


@pytest.mark.parametrize("own_validation", [False, True])
def test_training_search_and_test_text_are_disjoint(tmp_path, own_validation):
    paths = [tmp_path / name for name in ("a.txt", "b.txt")]
    for path, first in zip(paths, (0, 9000), strict=True):
        path.write_text("".join(f"{line}\n" for line in range(first, first + 9000)))
    source = {"data": paths[:1], "valid": paths[1:] * own_validation, "test": True}
    problem = TextProblem(
        source | {"valid_fraction": None, "split": "spread", "text_field": "text", "encoding": None},
        1,
        "cpu",
        ignore,
    )
    parts = ["".join(part).split() for part in (problem._train_text, *problem._held_out.values())]
    assert len(parts) == 3 and all(parts)
    assert sorted(map(int, itertools.chain(*parts))) == list(range(9000 * (1 + own_validation)))


def test_from_a_poor_start_to_a_config_that_train_takes(tmp_path):
    text, out = tmp_path / "text.txt", tmp_path / "sweep"
    text.write_text(prose(6000), encoding="utf-8")
    start = [f"--set={key}={value}" for key, value in (TINY | {"learning_rate": 1e-4}).items()]
    arguments = ("sweep", text, "--out", out, "--steps", 30, "--trials", 4, "--threads", 1, *start)
    with subprocess.Popen(command(*arguments), stdout=subprocess.DEVNULL) as other:
        result = result_of(*arguments)
    assert other.returncode == 0
    first, winner = result["arms"]
    assert (result["split"], winner["verdict"], len(result["progression"])) == ("test", "better", 5)
    assert result["bits_per_byte"] == winner["mean"] < first["mean"]
    assert result["importance"] == {}  # too few trials to tell

    tried = result_of("trial", out, "A crawl", "--set", "learning_rate=1e-6")
    assert (tried["trial"], tried["decision"], tried["best_trial"]) == (5, "discard", result["winner"])
    with pytest.raises(pocketlm.PocketError, match="all trials share steps"):
        pocketlm.trial(out, "Longer", set={"steps": 99})
    pocketlm.report(out)
    assert "A crawl" in next(out.glob("report/experiments/*.html")).read_text()

    pocketlm.train(text, tmp_path / "model", config=result["config"])
    used = pocketlm.inspect(tmp_path / "model")["run"]["settings"]
    best = tomllib.loads((out / "best.toml").read_text())
    assert all(
        used[key] == best[key] == result["settings"][key] for key in ("learning_rate", "optimizer", "steps")
    )


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_cut_journal_is_rebuilt_from_the_record(kept, tmp_path):
    searched(tmp_path, lambda s: s["dropout"], 5)
    content = (journal := tmp_path / "optuna.journal").read_bytes()
    journal.write_bytes(content[: int(kept * len(content))])
    search, _, trials = searched(tmp_path, lambda s: s["dropout"], 8)
    with search._proposer._study(trials, 0) as study:
        told = {trial.user_attrs["number"]: trial.value for trial in study.trials if trial.value is not None}
    assert told == {trial["number"]: trial["value"] for trial in trials[1:]} and len(told) == 8
