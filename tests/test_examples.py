"""The examples run, and the commands in the docs are ones that the command line takes."""

import csv
import re
import runpy
import shlex
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import typer
from test_sources import write_pdf

import pocketlm
from pocketlm.cli import app
from pocketlm.config import mixers

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.fixture
def example(monkeypatch, capsys):
    monkeypatch.setattr(mixers, "_registry", dict(mixers._registry))
    monkeypatch.chdir(ROOT)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
        return capsys.readouterr().out

    yield run
    mixers.loaded_plugins.clear()


def test_notes_to_llama_cpp(example, corpus, tmp_path):
    assert "bits per byte" in example("notes_to_llama_cpp", corpus.parent, tmp_path, 0.3)
    assert "Q4_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}


def test_compare_a_mixer(example, corpus, tmp_path):
    printed = example("compare_a_mixer", corpus, tmp_path, 0.05)
    assert re.search(r"shift,attention: \d\.\d+ bits per byte, (better|worse|inconclusive)", printed)
    assert "shift,attention" in Path(printed.split()[-1]).read_text()


def test_sweep_and_train(example, corpus, tmp_path):
    printed = example("sweep_and_train", corpus, tmp_path, 0.02)
    assert example("sweep_and_train", corpus, tmp_path, 0.02) == printed
    assert pocketlm.load(tmp_path / "model").score("the fox") < 0


def test_forecast_a_sensor(example, tmp_path):
    heat = 20 + 5 * np.sin(np.arange(1024) * np.pi / 12)
    rows = (
        f"{hour};{'' if hour % 97 == 5 else f'{heat[hour]:.3f}'.replace('.', ',')}" for hour in range(1000)
    )
    (tmp_path / "log.csv").write_text("hour;=heat\n" + "\n".join(rows))
    example("forecast_a_sensor", tmp_path / "log.csv", tmp_path, 1000)  # it stops after 60 passes
    header, *found = csv.reader((tmp_path / "forecast.csv").read_text().splitlines())
    assert header == ["steps ahead", "'=heat"]
    assert np.abs(np.array(found, float)[:, 1] - heat[1000:]).mean() < 0.4  # one step late would be 0.83


@pytest.mark.hub
def test_ask_your_pdfs(example, tmp_path):
    write_pdf(tmp_path / "boats.pdf", ["Roses are pruned in March.", "A ferry ticket costs twelve euros."])
    printed = example("ask_your_pdfs", tmp_path, tmp_path / "index", "How much is a ferry ticket?")
    assert printed == f"twelve euros ({tmp_path / 'boats.pdf'}, page 2)\n"


def test_documented_commands_parse(monkeypatch):
    monkeypatch.setattr(mixers, "load_plugin", lambda _: None)
    blocks = [block for page in PAGES for block in re.findall("```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    lines = re.findall("^pocketlm (.*)", "".join(blocks).replace("\\\n", ""), re.MULTILINE)
    assert len(lines) > 30
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        typer.main.get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
