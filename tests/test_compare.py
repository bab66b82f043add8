import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from conftest import TINY
from test_cli import PLUGIN, command, result_of, run

import pocketlm
from pocketlm.config import mixers
from pocketlm.lab.record import Experiment
from pocketlm.lab.study import Study, expand_arms

STUDIES = Path(__file__).parents[1] / "studies"


def arms_of(**study):
    return expand_arms(Study.parse(study))


def test_a_setting_goes_to_the_arms_that_have_it():
    arms = arms_of(settings={"heads": 2}, grid={"mixer": ["attention", "dplr"], "state_size": [8, 16]})
    assert arms == {
        "attention": {"heads": 2, "mixer": "attention"},
        "dplr state_size=8": {"mixer": "dplr", "state_size": 8},
        "dplr state_size=16": {"mixer": "dplr", "state_size": 16},
    }
    assert list(arms_of(grid={"mixer": ["conv", "conv"]})) == ["conv", "conv (2)"]


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"grid": {"widht": [1, 2]}}, "did you mean width"),
        ({"grid": {"width": 64}}, "give a list"),
        ({"grid": {"width": [64]}}, "needs 2 to"),
        ({"grid": {"steps": [1, 2]}}, "all arms share steps"),
        ({"grid": {key: list(range(1, 99)) for key in ("width", "layers", "context")}}, "more than 200"),
        ({"arms": {"a": {}, "b": {"state_size": 4}}}, "belongs to"),
        ({"arms": {"a": {"width": 8}}, "grid": {"width": [1, 2]}}, "keep one"),
        ({"settings": {"rank": 2}, "grid": {"width": [32, 64]}}, "belongs to dplr"),
        ({"steps": 5}, r"move it under \[settings\]"),
    ],
)
def test_a_bad_study_is_refused_by_name(study, message):
    with pytest.raises(pocketlm.PocketError, match=message):
        arms_of(**study)


@pytest.mark.parametrize("path", sorted(STUDIES.glob("*.toml")), ids=lambda path: path.stem)
def test_the_projects_studies_are_well_formed(path):
    study = Study.read(path)
    assert study.question and study.seeds >= 3 and len(expand_arms(study)) > 1


@pytest.fixture(scope="module")
def compared(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    shutil.copy(corpus, folder / "text.txt")
    (folder / "study.toml").write_text(
        """
        question = "Why?"
        data = "text.txt"
        seeds = 3
        settings = { tokens = 6400, width = 32, context = 32, batch_size = 4 }
        [arms]
        base = {}
        twin = {}
        slow = { learning_rate = 1e-5 }
        wide = { batch_size = 8 }
        adam = { optimizer = "adamw" }
        """,
        encoding="utf-8-sig",
    )
    return folder, result_of("compare", folder / "study.toml", "--out", folder / "out", "--keep-models")


def test_arms_are_paired_interleaved_and_judged(compared):
    folder, result = compared
    base, twin, slow, wide, _ = result["arms"]
    assert [arm["verdict"] for arm in (base, twin, slow)] == ["baseline", "inconclusive", "worse"]
    assert twin["values"] == base["values"] and len(set(base["values"])) == 3
    assert 0 < slow["interval"][0] < slow["mean"] - base["mean"] < slow["interval"][1]
    assert (wide["tokens"], wide["steps"], base["tokens"], base["steps"]) == (6400, 25, 6400, 50)
    assert wide["memory_bytes"] > base["memory_bytes"] > base["model_bytes"] == 4 * base["parameters"]
    assert 0 < result["references"]["Kneser-Ney"] < slow["mean"] and not result["memorised"]
    runs = Experiment(folder / "out").runs()
    assert [run["seed"] for run in runs] == [0] * 5 + [1] * 5 + [2] * 5
    assert [run["arm"] for run in runs[::5]] == ["base", "twin", "slow"]


def test_automatic_settings_are_shared_but_a_rate_follows_its_optimiser(compared):
    settings = {run["arm"]: run["settings"] | {"seed": 0} for run in Experiment(compared[0] / "out").runs()}
    assert settings["wide"] == settings["base"] | {"batch_size": 8}
    assert settings["adam"]["learning_rate"] < settings["base"]["learning_rate"] / 2


def test_a_kept_model_runs_and_a_record_notices_an_edit(compared, tmp_path):
    folder = shutil.copytree(compared[0] / "out", tmp_path / "out") / "runs" / "base-0"
    assert pocketlm.load(folder).score("the fox") < 0
    record = json.loads((folder / "result.json").read_text())
    record["result"]["value"] = 0.1
    (folder / "result.json").write_text(json.dumps(record))
    with pytest.raises(pocketlm.PocketError, match="changed after"):
        pocketlm.report(tmp_path)


def test_another_comparison_cannot_take_over_a_folder(compared):
    study, out = compared[0] / "study.toml", compared[0] / "out"
    with pytest.raises(pocketlm.PocketError, match="tokens is 6400 there and 99 here"):
        pocketlm.compare(study, out, tokens=99)
    with pytest.raises(pocketlm.PocketError, match="data differs"):
        pocketlm.compare([study, "builtin:fibonacci"], out)


def test_a_killed_comparison_resumes_without_repeating_a_run(tmp_path):
    (tmp_path / "text.txt").write_text("some words and more words. " * 300)
    out = tmp_path / "lab"
    flags = ("--vary", "width=16,32", "--steps", 100, "--seeds", 3, "--set", "batch_size=1")
    arguments = ("compare", tmp_path, "--out", out, "--context", 16, *flags)
    with subprocess.Popen(command(*arguments), stdout=subprocess.DEVNULL) as process:
        while not (before := {path: path.read_bytes() for path in out.glob("runs/[!.]*/*")}):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert len(before) < 6
    assert result_of(*arguments)["complete"]
    assert all(path.read_bytes() == content for path, content in before.items())


def test_the_fibonacci_text_is_flagged_and_one_seed_gives_no_verdict(tmp_path):
    result = pocketlm.compare("builtin:fibonacci", tmp_path, mixer=["conv", "attention"], seeds=1, time=0.2)
    assert (result["memorised"], result["overlap"]) == (True, 1)
    assert "Memorised" in result["caveats"][0]
    assert [(arm["verdict"], arm["interval"]) for arm in result["arms"]] == [
        ("baseline", None),
        ("inconclusive", None),
    ]
    assert all(arm["steps"] >= 1 for arm in result["arms"])


def test_failed_runs_are_recorded_and_the_rest_go_on(corpus, tmp_path, monkeypatch):
    class Faulty(torch.nn.Module):
        def __init__(self, width, fault):
            super().__init__()
            self.fault = fault

        def forward(self, x, state=None, layout=None):
            import os

            print("noise on standard output")
            return {
                "exit": lambda: os._exit(3),
                "raise": lambda: 1 / 0,
                "nan": lambda: (x * torch.nan, None),
                "peek": lambda: (x.roll(-1, 1), None),
            }[self.fault]()

    class Settings(pocketlm.MixerSettings):
        fault: str = ""

    monkeypatch.setattr(mixers, "_registry", dict(mixers._registry))
    pocketlm.register_mixer("faulty", Faulty, Settings)
    grid = {"mixer": ["faulty", "conv"], "fault": ["nan", "raise", "exit", "peek"]}
    result = pocketlm.compare(corpus, tmp_path, vary=grid, seeds=1, steps=5, set=TINY)
    assert [run["status"] for run in Experiment(tmp_path).runs()] == [
        "diverged",
        "crashed",
        "crashed",
        "crashed",
        "finished",
    ]
    assert (
        "ZeroDivisionError" in result["arms"][1]["errors"][0] and "status 3" in result["arms"][2]["errors"][0]
    )
    assert [arm["mean"] is None for arm in result["arms"]] == [True, True, True, True, False]
    assert "not causal" in result["arms"][3]["errors"][0]
    assert pocketlm.report(tmp_path)["runs"] == 5


def test_a_task_with_matched_parameters(tmp_path):
    arms = {"base": {"mixer": "conv"}, "dplr": {"mixer": "dplr"}, "deep": {"mixer": "conv", "layers": 6}}
    options = {"task": "increment", "task_options": {"length": 8, "classes": 8}, "steps": 40, "seeds": 2}
    result = pocketlm.compare(out=tmp_path, arms=arms, match_parameters=True, **options)
    base, *others = result["arms"]
    assert (result["metric"], result["lower_is_better"], result["references"]) == (
        "accuracy",
        False,
        {"chance": 1 / 8},
    )
    assert base["mean"] > 0.9
    assert [arm["parameters"] for arm in others] == pytest.approx([base["parameters"]] * 2, rel=0.04)
    assert others[1]["differs"]["width"] < base["differs"]["width"] == others[0]["differs"]["width"]


def test_an_edited_plugin_cannot_join_its_earlier_runs(corpus, tmp_path):
    plugin = Path(shutil.copy(PLUGIN, tmp_path))
    flags = ("--plugin", plugin, "--mixer", "shift", "--mixer", "conv", "--steps", 20, "--seeds", 1)
    assert not result_of("compare", corpus, "--out", tmp_path / "out", *flags)["arms"][0]["errors"]
    plugin.write_text(plugin.read_text().replace("0.5", "0.1"))
    assert "token_shift.py has changed" in run("compare", corpus, "--out", tmp_path / "out", *flags).stderr
