from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import prose, random_model, saved

import pocketlm
from pocketlm.runtime.sampling import Sampling

LONG = {"max_tokens": 150, "ignore_eos": True}  # several times the context


@pytest.fixture(params=["float_model", "packed_model"])
def model(request):
    return pocketlm.load(request.getfixturevalue(request.param))


def test_a_seed_repeats_and_another_differs(model):
    first, again, other = (model.generate("the", seed=seed, **LONG) for seed in (1, 1, 2))
    assert first == again != other


def test_temperature_zero_ignores_the_seed_and_equals_top_one(model):
    assert model.generate(temperature=0, seed=1, **LONG) == model.generate(top_k=1, seed=2, **LONG)


def test_a_stop_string_ends_the_text_before_it_and_is_never_streamed(model):
    whole = model.generate("the", seed=3, **LONG)
    stop = whole[40:49]
    generation = model.stream("the", seed=3, stop=["never said", stop], **LONG)
    assert "".join(generation) == whole[: whole.index(stop)]
    assert generation.finish_reason == "stop"


def test_a_prompt_past_the_context_is_read_from_its_end(model, caplog):
    ending = prose(200)
    assert model.generate("one start " + ending, seed=0) == model.generate("another " * 999 + ending, seed=0)
    assert "reads the last 32" in caplog.text


def test_text_past_the_context_is_as_likely_as_text_within_it(float_model):
    model = pocketlm.load(float_model)
    text = model.generate("the", max_tokens=2000, seed=0, ignore_eos=True)
    assert -model.score(text[-500:]) < -1.3 * model.score(prose(1000, 5)[:500])


def test_streams_and_threads_on_one_model_do_not_disturb_each_other(model):
    alone = [model.generate("the", seed=seed, **LONG) for seed in range(4)]
    streams, texts = [iter(model.stream("the", seed=seed, **LONG)) for seed in range(4)], [""] * 4
    for _ in range(200):
        texts = [text + next(stream, "") for text, stream in zip(texts, streams, strict=True)]
    assert texts == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: model.generate("the", seed=seed, **LONG), range(4))) == alone


def test_the_end_token_stops_unless_ignored(tmp_path):
    backbone = random_model(tied=False, bias=True)
    backbone.head.bias.data[256] = 100
    model = pocketlm.load(saved(backbone, tmp_path))
    stopped, ignored = model.stream("a").summary(), model.stream("a", max_tokens=9, ignore_eos=True).summary()
    assert (stopped["token_ids"], stopped["finish_reason"]) == ([], "end_of_text")
    assert (ignored["token_ids"], ignored["finish_reason"]) == ([256] * 9, "length")


def test_two_threads_give_the_tokens_of_one_after_a_prefill_of_several_passes(tmp_path):
    backbone = random_model(width=256, context=700, tied=False)
    prompt = prose(200).encode("ascii", "ignore")[:600]
    one, two = (
        pocketlm.generate(
            saved(backbone, tmp_path),
            prompt.decode(),
            threads=threads,
            temperature=0,
            max_tokens=40,
            ignore_eos=True,
        )
        for threads in (1, 2)
    )
    tokens = torch.tensor([[256, *prompt, *two["token_ids"][:-1]]])
    assert one["token_ids"] == two["token_ids"] == backbone(tokens)[0].argmax(-1)[0, 600:].tolist()


@pytest.mark.parametrize(
    "bad", [{"temperature": -1}, {"top_p": 0}, {"max_tokens": -1}, {"stop": ""}, {"topk": 3}]
)
def test_bad_sampling_settings_are_named(model, bad):
    with pytest.raises(pocketlm.PocketError, match=next(iter(bad))):
        model.generate(**bad)


@pytest.mark.parametrize("window", [[0, 10**6], [-1, 0], [0] * 99])
def test_ids_and_lengths_are_checked_before_a_kernel_runs(model, window):
    with pytest.raises(ValueError, match="fit the context"):
        model.engine.score([np.array(window)])
    with pytest.raises(ValueError, match="fit the context"):
        model.engine.extend(window, np.zeros(1), Sampling())


@pytest.mark.parametrize("ternary", [False, True])
def test_a_recurrent_model_carries_its_state_past_the_context(ternary, tmp_path, caplog):
    backbone, prompt = (
        random_model(mixer="dplr,delta", context=16, tied=False, ternary=ternary),
        "a long prompt " * 5,
    )
    model = pocketlm.load(saved(backbone, tmp_path))
    for index, _ in enumerate(
        generation := model.stream(prompt, max_tokens=90, temperature=0, ignore_eos=True)
    ):
        if index == 9:
            model.score("another caller takes the engine")
    new = generation.token_ids
    logits = backbone(torch.tensor([[256, *prompt.encode(), *new[:-1]]]))[0][0, 70:]
    shortfall = logits.max(1).values - logits[range(90), new]
    assert shortfall.max() <= (0.05 if ternary else 1e-4)
    assert not caplog.text


def test_a_stepping_mode_can_be_chosen_when_loading(float_model, tmp_path):
    folder = saved(random_model(mixer="gamma"), tmp_path / "exact")
    lite = saved(
        random_model(mixer="gamma", mixer_settings={"gamma": {"stepping": "lite"}}), tmp_path / "lite"
    )
    scores = [
        pocketlm.load(path, stepping=mode).score("text")
        for path, mode in ((folder, "lite"), (lite, None), (folder, None))
    ]
    assert scores[0] == scores[1] != scores[2]
    with pytest.raises(pocketlm.PocketError, match="stepping"):
        pocketlm.load(folder, stepping="fast")
    with pytest.raises(pocketlm.PocketError, match="no enhanced gamma"):
        pocketlm.load(float_model, stepping="lite")
