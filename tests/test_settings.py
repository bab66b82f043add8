import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketlm import PocketError
from pocketlm.config.mixers import mixer_entry
from pocketlm.config.overrides import (
    MODEL_KEYS,
    build_run,
    layered,
    parse_assignments,
    run_settings,
    with_preset,
)
from pocketlm.config.training import TrainingConfig


def run_of(*assignments):
    return build_run(with_preset(parse_assignments(assignments)))


def test_a_plain_key_reaches_every_mixer_and_a_dotted_key_only_one():
    mixers = run_of("mixer=conv,attention", "mixer_dim=96", "conv.mixer_dim=48").model.mixer_settings
    assert (mixers["attention"]["mixer_dim"], mixers["conv"]["mixer_dim"]) == (96, 48)


def test_settings_override_a_preset_even_its_mixer():
    model = run_of("preset=llama-24m", "mixer=conv", "layers=2", "ternary=false").model
    assert (model.layer_mixers, model.width, model.ternary) == (["conv", "conv"], 512, False)


def test_a_later_budget_replaces_an_earlier_one_of_either_kind():
    assert layered({"time": 5, "attention": {"heads": 2}}, {"steps": 3}) == {"steps": 3, "attention.heads": 2}


def test_resolved_settings_build_the_same_run():
    run = run_of("preset=llama-24m", "kv_heads=2", "steps=5", "learning_rate=1e-3")
    assert build_run(run_settings(run)) == run


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["learning_rat=1"], "unknown setting 'learning_rat' .did you mean learning_rate"),
        (["mixer=conv", "heads=2"], "'heads' belongs to attention"),
        (["mixer=atention"], "unknown mixer 'atention' .did you mean attention"),
        (["width=wide"], "setting width = 'wide'"),
        (["width=true"], "setting width = True"),
        (["learning_rate=nan"], "setting learning_rate = nan"),
        (["batch_size=0"], "setting batch_size = 0"),
        (["heads=3"], "multiple of 2 . heads"),
        (["heads=4", "kv_heads=3"], "multiple of kv_heads"),
        (["time=1", "steps=1"], "one budget"),
        (["preset=huge"], "unknown preset 'huge'"),
        (["width"], "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(assignments, message):
    with pytest.raises(PocketError, match=message):
        run_of(*assignments)


@given(
    key=st.sampled_from([*MODEL_KEYS, *TrainingConfig.model_fields, "heads", "preset"]),
    value=st.text(max_size=6),
)
def test_any_value_is_accepted_or_refused_in_one_line(key, value):
    try:
        assert run_of(f"{key}={value}").model.width > 0
    except PocketError as error:
        assert "\n" not in str(error)


DOCS = Path(__file__).parents[1] / "docs"


def test_the_docs_list_every_setting():
    documented = set(
        re.findall(r"`(\w+)`", "".join((DOCS / name).read_text() for name in ("settings.md", "tries.md")))
    )
    of_mixers = (
        key
        for name in ("attention", "conv", "gamma", "dplr", "delta", "h4")
        for key in mixer_entry(name).settings.model_fields
    )
    keys = {*MODEL_KEYS, *TrainingConfig.model_fields, *of_mixers}
    assert keys <= documented


def test_taonet_sizes_its_state_space_mixers_unless_told_otherwise():
    preset, changed = (
        run_of("preset=taonet", "mixer=dplr,attention", *more).model for more in ([], ["mixer_dim=64"])
    )
    core = preset.settings_of("dplr")
    assert (core.mixer_dim, core.state_size, core.shift) == (128, 16, "channel")
    assert (preset.settings_of("attention").mixer_dim, changed.settings_of("dplr").mixer_dim) == (256, 64)
