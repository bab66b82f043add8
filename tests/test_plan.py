"""The automatic settings, for machines of a stated speed."""

import pytest
from conftest import prose

from pocketlm.config.overrides import build_run, run_settings
from pocketlm.data.split import sample
from pocketlm.data.tokenizer_kinds import ByteTokenizer
from pocketlm.training import plan

SPEED = 6e10


def planned(tokens, speed=SPEED, **given):
    return build_run(
        plan.Planner(given, [prose(100)], speed, False).for_stream(ByteTokenizer(), None, tokens)
    )


def test_the_model_grows_with_the_budget_the_machine_and_the_corpus():
    def size(*arguments, **given):
        return planned(*arguments, **given).model.rough_parameters

    assert size(10**8, time=2) < size(10**8, time=60) < size(10**8, 10 * SPEED, time=60)
    assert size(10**4, time=3600) < size(10**5, time=3600) < size(10**8, time=3600)


def test_regularisation_grows_with_the_passes_over_the_text():
    once, often = (run_settings(planned(tokens, time=60)) for tokens in (10**8, 10**5))
    assert once["token_dropout"] == once["dropout"] == 0 < min(often["token_dropout"], often["dropout"])
    assert once["weight_decay"] < often["weight_decay"]
    assert often["keep_best"] and often["max_epochs"]


def test_a_budget_of_steps_needs_no_timing_and_two_shapes_get_the_same_batches():
    floats, trits = planned(10**6, None, steps=500), planned(10**6, None, steps=500, ternary=True, width=256)
    assert (floats.training.batch_size, floats.model.context) == (
        trits.training.batch_size,
        trits.model.context,
    )
    assert not floats.training.keep_best and not floats.training.max_epochs


@pytest.mark.parametrize("time", [0.01, 2, 60, 10**6])
@pytest.mark.parametrize("tokens", [20, 10**4, 10**9])
def test_the_default_model_stays_inside_the_lfm2_graph(time, tokens):
    model = planned(tokens, time=time).model
    assert set(model.layer_mixers) == {"conv", "attention"}
    assert (model.norm, model.feed_forward, model.bias, model.added_positions) == (
        "rms",
        "swiglu",
        False,
        "none",
    )
    attention = model.settings_of("attention")
    assert attention.qk_norm and attention.rotary and attention.qk_norm_eps == model.norm_eps
    assert attention.mixer_dim == model.settings_of("conv").mixer_dim == model.width
    assert model.context < tokens


def test_given_settings_win_and_the_rest_make_room_for_them():
    run = planned(10**6, time=2, heads=7, mixer="conv,conv,conv,attention", batch_size=3, learning_rate=0.5)
    assert (run.training.batch_size, run.training.learning_rate, run.training.short_rows) == (3, 0.5, 0)
    assert run.model.layers == 4 and run.model.width % 14 == 0


def test_a_corpus_far_past_the_budget_is_sampled_evenly():
    documents = [f"{index:05} " * 200 for index in range(10_000)]
    short, long = (plan.Planner({"time": time}, documents, SPEED, False) for time in (1, 3600))
    assert long.text_limit(ByteTokenizer()) is None
    limit = short.text_limit(ByteTokenizer())
    kept = sample(documents, limit)
    assert sum(map(len, kept)) == pytest.approx(limit, rel=0.01)
    assert set(kept) < set(documents)
    assert int(kept[len(kept) // 2][:5]) == pytest.approx(5000, abs=10)
