import csv

import pytest
import torch

import pocketlm
from pocketlm.lab.memory import peak_bytes

SMALL = {"batch_size": 2, "repeats": 1, "set": {"width": 32}}


def test_peak_memory_counts_what_is_alive_at_once():
    def work():
        kept = torch.zeros(1000)
        for _ in range(5):
            (kept + 1).view(10, 100)

    assert peak_bytes(work) == 8000


def test_a_sweep_reports_state_and_exactness_for_each_case(tmp_path):
    options = {"length": [16, 32], "vary": {"stepping": ["exact", "lite"]}, "csv": tmp_path / "out.csv"}
    cases = pocketlm.bench(["gamma", "attention"], **options, **SMALL)["cases"]
    gammas, attention = cases[:4], cases[4:]
    assert [case["match_mse"] < 1e-10 for case in cases] == [True, False, True, False, True, True]
    assert {case["state_bytes"] for case in gammas} == {4 * (32 + 32)}
    assert attention[1]["state_bytes"] == 2 * attention[0]["state_bytes"]
    assert gammas[0]["backend"].endswith("/scan") and gammas[2]["peak_bytes"] > gammas[0]["peak_bytes"]
    with (tmp_path / "out.csv").open() as file:
        written = [float(row["step_tokens_per_second"]) for row in csv.DictReader(file)]
    assert written == [case["step_tokens_per_second"] for case in cases]


def test_a_preset_measures_the_whole_model():
    result = pocketlm.bench("dplr,attention", preset="taonet", length=16, **SMALL)
    assert result["scope"] == "model"
    assert result["cases"][0]["parameters"] > 8192 * 32


def test_a_setting_that_no_mixer_has_is_refused():
    with pytest.raises(pocketlm.PocketError, match="'rank'"):
        pocketlm.bench("conv", vary={"rank": [1, 2]})


@pytest.mark.parametrize("key", ["layers", "learning_rate"])
def test_a_setting_that_cannot_matter_is_refused(key):
    with pytest.raises(pocketlm.PocketError, match="does not affect"):
        pocketlm.bench("conv", vary={key: [1, 2]})
