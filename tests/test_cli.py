"""The commands as people run them, each in a process of its own."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pocketlm

PLUGIN = Path(__file__).parents[1] / "examples" / "token_shift.py"


def command(*arguments):
    return [sys.executable, "-m", "pocketlm", *map(str, arguments)]


def run(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, encoding="utf-8", **options)


def result_of(*arguments):
    process = run(*arguments, "--json")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_from_text_to_a_packed_model_that_generates(corpus, tmp_path):
    model, packed, config = tmp_path / "model", tmp_path / "model.pocket", tmp_path / "settings.toml"
    config.write_text("width = 32\nlayers = 4\nsteps = 999\n[attention]\nheads = 2\n", encoding="utf-8-sig")
    options = (
        "--steps",
        40,
        "--ternary",
        "--config",
        config,
        "--set",
        "layers=2",
        "--mixer",
        "conv,attention",
    )
    trained = result_of("train", corpus, "--out", model, "--valid", corpus, *options)
    assert trained["steps"] == 40
    assert {"train_seconds", "tokens_per_second", "backend"} <= set(trained)
    assert result_of("export", model, "--format", "packed", "--out", packed)["bytes"] == packed.stat().st_size
    assert result_of("eval", packed, corpus)["bits_per_byte"] == pytest.approx(
        trained["bits_per_byte"], rel=5e-3
    )
    inspected = result_of("inspect", packed)
    assert (inspected["layers"], inspected["parameters"]) == (["conv", "attention"], trained["parameters"])
    assert inspected["config"]["mixer_settings"]["attention"]["heads"] == 2
    assert "finished" in run("inspect", model).stdout
    options = ("generate", packed, "--prompt", "the 雨", "--max-tokens", 20, "--seed", 1, "--ignore-eos")
    generated = result_of(*options)
    assert len(generated["token_ids"]) == 20
    assert min(generated["prefill_tokens_per_second"], generated["decode_tokens_per_second"]) > 0
    assert run(*options).stdout == f"the 雨{generated['text']}\n"


def test_generating_and_scoring_import_no_pytorch(ternary_model, packed_model, corpus):
    script = (
        "import sys, pocketlm, pocketlm.cli\n"
        "for model in sys.argv[2:]: pocketlm.generate(model); pocketlm.eval(model, sys.argv[1])\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, corpus, ternary_model, packed_model]).returncode == 0


def test_a_plugin_mixer_trains_and_generates_through_pytorch_and_says_so(corpus, tmp_path):
    result_of(
        "train",
        corpus,
        "--out",
        tmp_path,
        "--steps",
        3,
        "--plugin",
        PLUGIN,
        "--mixer",
        "shift",
        "--set",
        "initial_gain=1",
    )
    process = run("generate", tmp_path, "--plugin", PLUGIN, "--max-tokens", 5, "--json")
    assert json.loads(process.stdout)["backend"].startswith("torch")
    assert "runs in PyTorch" in process.stderr
    assert "--plugin" in run("generate", tmp_path).stderr


def test_a_mixer_registers_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "extra_mixers.py").write_text(
        "import pocketlm\npocketlm.register_mixer('extra', 'pocketlm.nn:ShortConv')"
    )
    (tmp_path / "extra-1.dist-info").mkdir()
    (tmp_path / "extra-1.dist-info" / "METADATA").write_text("Name: extra\nVersion: 1")
    (tmp_path / "extra-1.dist-info" / "entry_points.txt").write_text(
        "[pocketlm.mixers]\nextra = extra_mixers"
    )
    process = run("train", PLUGIN, "--out", "model", "--steps", 1, "--mixer", "extra", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert pocketlm.inspect(tmp_path / "model")["layers"][0] == "extra"


def test_ctrl_c_says_how_to_resume(corpus, tmp_path):
    arguments = command(
        "train", corpus, "--out", tmp_path, "--steps", 10**6, "--set", "width=32", "--set", "layers=1"
    )
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "tokens/s" in line and "left" in line)
        process.send_signal(signal.SIGINT)
        assert "--resume" in process.stderr.read()
    assert process.returncode == 130
    assert pocketlm.inspect(tmp_path)["run"]["status"] == "interrupted"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["train", "absent.txt", "--out", "model"], "absent.txt"),
        (["train", "absent.txt", "--out", "model", "--set", "widht=3"], "widht"),
        (["train", "absent.txt", "--out", "model", "--device", "tpu"], "tpu"),
        (["train", "absent.txt"], "--out"),
        (["generate", "nowhere"], "nowhere"),
        (["generate", PLUGIN], PLUGIN.name),
        (["generate", ".", "--max-tokens", "many"], "--max-tokens"),
        (["export", ".", "--format", "onnx", "--out", "file"], "onnx"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(arguments, named, tmp_path):
    process = run(*arguments, cwd=tmp_path)
    assert process.returncode != 0
    assert (process.stdout, process.stderr.count("\n")) == ("", 1)
    assert named in process.stderr
    assert not list(tmp_path.iterdir())


def test_the_demo_shows_a_sample_and_leaves_an_earlier_demo_alone(tmp_path):
    (tmp_path / "pocketlm-demo").mkdir()
    process = run("demo", "--time", 1, cwd=tmp_path)
    assert "When a function is called," in process.stdout
    assert "pocketlm generate pocketlm-demo-2" in process.stdout
    assert pocketlm.inspect(tmp_path / "pocketlm-demo-2")["run"]["status"] == "finished"


def test_doctor_runs_the_cpu_backends_and_explains_the_rest():
    backends = result_of("doctor")["backends"]
    assert all(backends[name]["runs"] for name in ("runtime float", "runtime ternary", "train cpu float32"))
    assert all(check["detail"] for check in backends.values())


def test_task_scores_and_plots(tmp_path):
    process = run("task", "previous", "--steps", 100, "--length", 32, "--classes", 16, "--json", cwd=tmp_path)
    result = json.loads(process.stdout)
    assert result["accuracy"] > 0.999
    assert (tmp_path / result["plot"]).read_bytes().startswith(b"\x89PNG")


def test_bench_prints_a_table_and_a_profile():
    options = ("--length", 16, "--set", "width=32", "--repeats", 1, "--profile")
    process = run("bench", "--mixer", "dplr", "--vary", "path=scan,fft", *options)
    assert all(
        word in process.stdout for word in ("dplr 8x16 path=fft", "match MSE", "StateSpaceScanBackward")
    )
