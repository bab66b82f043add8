"""The adapter in the real lm-evaluation-harness."""

import json
from types import SimpleNamespace

import pytest
from conftest import prose
from encoders import write_lines
from exports import saved_with
from lm_eval.api.registry import get_model

import pocketlm
from pocketlm.interop.harness import PocketLM


def requests(*pairs):
    return [SimpleNamespace(args=pair) for pair in pairs]


def define(folder, name, records, **task):
    files = {
        "data_files": {"test": str(write_lines(folder / f"{name}.jsonl", records))},
        "cache_dir": str(folder),
    }
    task |= {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps(task))


def test_tasks_of_each_kind(float_model, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    model, texts = pocketlm.load(float_model), [{"text": prose(words, words)} for words in (3, 40, 200)]
    define(
        tmp_path, "rolling", texts, output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text"
    )
    questions = [
        {"q": "the red", "choices": ["zzzq", "fox", "qqqz", "xqxq"][:count], "a": 1} for count in (2, 4)
    ]
    fields = {"doc_to_text": "q", "doc_to_target": "a"}
    define(tmp_path, "choice", questions, output_type="multiple_choice", doc_to_choice="choices", **fields)
    written = [{"q": "the", "a": model.generate("the", temperature=0, max_tokens=6, stop="\n")}]
    limits = {"until": ["\n"], "max_gen_toks": 6}
    define(tmp_path, "writing", written, output_type="generate_until", generation_kwargs=limits, **fields)
    found = pocketlm.eval(float_model, tasks="rolling,choice,writing", include_path=tmp_path)["tasks"]
    expected = pocketlm.eval(float_model, tmp_path / "rolling.jsonl")["byte_perplexity"]
    assert found["rolling"]["byte_perplexity"] == pytest.approx(expected, rel=1e-6)
    assert (found["choice"]["acc"], found["choice"]["chance"], found["writing"]["exact_match"]) == (
        1,
        0.375,
        1,
    )


def test_likelihoods_equal_those_of_the_hf_backend(float_model, tmp_path):
    pocketlm.export(float_model, tmp_path, format="hf")
    likeliest = pocketlm.generate(float_model, "the red", temperature=0, max_tokens=1)["text"]
    pairs = [("the red", " fox"), ("the red ", "dog sees"), ("", "a house"), (prose(80), " 雨 山")]
    asked = requests(*pairs, ("the red", likeliest))
    ours = get_model("pocketlm")(float_model, batch_size=8).loglikelihood(asked)
    theirs = get_model("hf")(str(tmp_path), device="cpu").loglikelihood(asked)
    assert [nats for nats, _ in ours] == pytest.approx([nats for nats, _ in theirs], abs=1e-3)
    assert [top for _, top in ours] == [top for _, top in theirs] and ours[-1][1]


@pytest.mark.parametrize("mixer", ["dplr", "delta", "conv,h4"])
def test_choices_that_share_a_context_score_as_they_do_alone(mixer, tmp_path):
    saved_with(tmp_path, mixer=mixer)
    asked, model = (
        requests(*(("the old quiet fox", end) for end in (" sees", " finds a", ""))),
        PocketLM(tmp_path),
    )
    alone = [model.loglikelihood([request])[0][0] for request in asked]
    assert [nats for nats, _ in model.loglikelihood(asked)] == pytest.approx(alone, abs=1e-3)
