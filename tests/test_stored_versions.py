"""Files that earlier releases wrote, with a layer of every mixer, keep opening and mean the same."""

import json
import shutil
from pathlib import Path

import pytest

import pocketlm

pytestmark = pytest.mark.parametrize(
    "version", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.name
)


def test_models_score_as_they_did(version):
    for name, expected in json.loads((version / "bits_per_byte.json").read_text()).items():
        assert pocketlm.eval(version / name, version / "text.txt")["bits_per_byte"] == pytest.approx(
            expected, rel=2e-3
        )


def test_a_checkpoint_resumes(version, tmp_path):
    before = pocketlm.inspect(version / "model")["run"]["result"]
    folder = shutil.copytree(version / "model", tmp_path / "model")
    after = pocketlm.train(version / "text.txt", folder, resume=True, steps=before["steps"] + 2)
    assert after["steps"] == before["steps"] + 2
    assert after["bits_per_byte"] == pytest.approx(before["bits_per_byte"], rel=0.05)


def test_experiments_report_as_they_did(version, tmp_path):
    folder = shutil.copytree(version / "lab", tmp_path / "lab")
    assert pocketlm.report(folder)["experiments"] == 2
    assert (folder / "report" / "arms.csv").read_text() == (version / "arms.csv").read_text()


@pytest.mark.parametrize(
    ("query", "keywords_only"),
    [("brake pads", True), pytest.param("automobile repair", False, marks=pytest.mark.hub)],
)
def test_an_index_finds_what_it_did(version, query, keywords_only, tmp_path):
    folder = shutil.copytree(version / "index", tmp_path / "index")
    assert pocketlm.search(folder, query, keywords_only=keywords_only)["hits"][0]["id"] == "car"
