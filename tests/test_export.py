"""Exports against Transformers and the `gguf` reader, and imports of what Transformers saved."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from conftest import prose
from exports import GRAPHS, IDS, TEXTS, TOKENIZERS, logits_of, relative_error, saved_with
from transformers import AutoModelForCausalLM, AutoTokenizer

import pocketlm
from pocketlm import PocketError
from pocketlm.formats.reader import read_model
from pocketlm.nn.weights import backbone_of, ternary_arrays


def in_transformers(tmp_path):
    pocketlm.export(tmp_path, tmp_path / "hf", format="hf")
    return AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), AutoTokenizer.from_pretrained(
        tmp_path / "hf"
    )


def continued(model, tokenizer, prompts, **options):
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    return model.generate(**inputs, max_new_tokens=8, eos_token_id=None, **options)[:, -8:].tolist()


def greedy(folder, prompt):
    return pocketlm.generate(folder, prompt, max_tokens=8, temperature=0, ignore_eos=True)["token_ids"]


@pytest.mark.parametrize("graph", ["lfm2", "qwen3", "llama"])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_token_ids(kind, graph, tmp_path):
    _, ours = saved_with(tmp_path, kind, **GRAPHS[graph])
    _, theirs = in_transformers(tmp_path)
    again = read_model(tmp_path / "hf").tokenizer
    for text in TEXTS:
        ids = ours.encode(text).tolist()
        assert theirs(text).input_ids == [ours.end_of_text, *ids]
        assert theirs.decode(ids) == text == again.decode(ids)
        assert again.opened(again.encode(text)).tolist() == [ours.end_of_text, *ids]


@pytest.mark.parametrize("graph", GRAPHS)
def test_stock_graphs(graph, tmp_path):
    ours, _ = saved_with(tmp_path, **GRAPHS[graph])
    theirs, tokenizer = in_transformers(tmp_path)
    assert theirs.config.model_type == graph.partition(",")[0]
    assert relative_error(logits_of(theirs), logits_of(ours)) < 1e-4
    assert continued(theirs, tokenizer, ["a fox"]) == [greedy(tmp_path, "a fox")]
    assert np.array_equal(logits_of(backbone_of(read_model(tmp_path / "hf"))), logits_of(ours))


@pytest.mark.parametrize("mixer", ["gamma,attention", "dplr", "selective", "delta", "linear", "conv,h4"])
def test_other_mixers(mixer, tmp_path):
    ours, _ = saved_with(tmp_path, mixer=mixer, ternary=mixer == "dplr")
    theirs, tokenizer = in_transformers(tmp_path)
    assert relative_error(logits_of(theirs), logits_of(ours)) < 1e-5
    prompts = ["a", "the red fox"]
    assert continued(theirs, tokenizer, prompts) == [greedy(tmp_path, prompt) for prompt in prompts]
    beams = theirs.generate(torch.tensor([[256, 97]]), max_new_tokens=5, num_beams=3, **_SCORED)
    ids = beams.sequences
    assert beams.sequences_scores == pytest.approx(-theirs(ids, labels=_after(ids, 2)).loss.item(), rel=0.01)
    assert pocketlm.load(tmp_path / "hf").score("a fox") == pocketlm.load(tmp_path).score("a fox")


_SCORED = {"return_dict_in_generate": True, "output_scores": True}


def _after(ids, count):
    return ids.masked_fill(torch.arange(ids.shape[1]) < count, -100)


def test_importing_pocketlm_first_is_enough_and_loads_nothing(tmp_path):
    saved_with(tmp_path, mixer="dplr")
    pocketlm.export(tmp_path, tmp_path / "hf", format="hf")
    code = (tmp_path / "hf/README.md").read_text().split("```")[1].removeprefix("python")
    checked = code.replace(
        "from transformers", "assert 'torch' not in __import__('sys').modules\nfrom transformers"
    )
    assert "Once" in subprocess.check_output([sys.executable, "-c", checked], cwd=tmp_path / "hf", text=True)


def test_the_card_gives_the_run_and_no_path(ternary_model, tmp_path):
    pocketlm.export(ternary_model, tmp_path, format="hf")
    card, run = (tmp_path / "README.md").read_text(), pocketlm.inspect(ternary_model)["run"]
    assert f"| bits per byte | {round(run['result']['bits_per_byte'], 4)} |" in card
    assert ternary_model.name not in card
    text = prose(30, seed=1)
    assert pocketlm.load(tmp_path).score(text) == pytest.approx(
        pocketlm.load(ternary_model).score(text), rel=0.01
    )


@pytest.mark.parametrize(("width", "kind"), [(256, "TQ2_0"), (96, "Q4_0"), (40, "F16")])
def test_ternary_weights_lose_nothing_in_gguf(width, kind, tmp_path):
    model, _ = saved_with(tmp_path, width=width, ternary=True)
    pocketlm.export(tmp_path, tmp_path / "m.pocket")
    rounded = ternary_arrays(model)
    trits, scales = (rounded[f"blocks.0.mixer.bcx.weight{end}"] for end in ("", ".scale"))
    for source in (tmp_path, tmp_path / "m.pocket"):
        pocketlm.export(source, tmp_path / "m.gguf", format="gguf", overwrite=True)
        tensor = next(t for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors if "in_proj" in t.name)
        assert tensor.tensor_type.name == kind
        assert np.array_equal(
            gguf.dequantize(tensor.data, tensor.tensor_type), trits * scales.astype("f2")[:, None]
        )


@pytest.mark.parametrize(
    ("settings", "part"),
    [
        ({"mixer": "conv,dplr"}, "dplr mixer"),
        ({"mixer": "conv"}, "no attention"),
        ({"norm": "layer"}, "norm=layer"),
        ({"feed_forward": "gelu"}, "gelu"),
        ({"embedding_scale": 2}, "embedding_scale"),
        ({"mixer_settings": {"attention": {"qk_norm": False}}}, "qk_norm"),
        ({"mixer_settings": {"conv": {"mixer_dim": 32}}}, "conv.mixer_dim"),
    ],
)
def test_what_llama_cpp_cannot_express_is_named(settings, part, tmp_path):
    saved_with(tmp_path, **settings)
    with pytest.raises(PocketError, match=part):
        pocketlm.export(tmp_path, tmp_path / "m.gguf", format="gguf")
    assert not (tmp_path / "m.gguf").exists()


def test_an_export_never_replaces_a_model(tmp_path):
    for name in "ab":
        saved_with(tmp_path / name)
    for out, format in (("a", "hf"), ("b", "hf"), ("a/model.safetensors", "gguf")):
        with pytest.raises(PocketError, match="own files"):
            pocketlm.export(tmp_path / "a", tmp_path / out, format=format, overwrite=True)


def pretrained(folder, graph, dtype=torch.float32):
    """Its tokenizer lacks most bytes, puts a space first, and has a start token of its own."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer, inner.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(),
        tokenizers.decoders.ByteLevel(),
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=90, special_tokens=["<s>", "</s>"], show_progress=False
    )
    inner.train_from_iterator([prose(500)], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>"
    )
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    extra = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 24} if graph == "lfm2" else {}
    config = transformers.AutoConfig.for_model(
        graph, vocab_size=96, num_key_value_heads=2, initializer_range=0.2, **shape, **extra
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).to(dtype).eval()
    model.save_pretrained(folder, max_shard_size="30KB")
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize(
    ("graph", "dtype"), [("llama", "bfloat16"), ("qwen3", "float32"), ("lfm2", "float16")]
)
def test_imported_models(graph, dtype, tmp_path):
    tokenizer = pretrained(tmp_path, graph, getattr(torch, dtype))
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert (
        relative_error(logits_of(backbone_of(read_model(tmp_path)), IDS % 96), logits_of(theirs, IDS % 96))
        < 1e-4
    )
    ours, ids = pocketlm.load(tmp_path, context=64), tokenizer("the red fox?").input_ids
    assert ours.tokenizer.encode("the red fox?").tolist() == ids
    whole = torch.tensor([[tokenizer.bos_token_id, *ids]])
    assert ours.score("the red fox?") == pytest.approx(
        -len(ids) * theirs(whole, labels=whole).loss.item(), rel=1e-4
    )
    expected = theirs.generate(torch.tensor([ids]), max_new_tokens=8, eos_token_id=None)[0, -8:].tolist()
    assert (
        ours.stream("the red fox?", max_tokens=8, temperature=0, ignore_eos=True).summary()["token_ids"]
        == expected
    )


@pytest.mark.parametrize("ternary", [False, True])
def test_fine_tuning_an_imported_model(ternary, corpus, tmp_path):
    pretrained(tmp_path / "hf", "llama")
    before = pocketlm.eval(tmp_path / "hf", corpus, context=32)["bits_per_byte"]
    pocketlm.train(corpus, tmp_path / "m", init=tmp_path / "hf", steps=30, ternary=ternary, context=32)
    pocketlm.train(corpus, tmp_path / "m", resume=True, steps=40)
    assert pocketlm.eval(tmp_path / "m", corpus)["bits_per_byte"] < 0.9 * before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2 graph"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "scaled rotary"),
        ({"num_hidden_layers": 1}, "no place for"),
        ({"hidden_size": "wide"}, "damaged|wide"),
    ],
)
def test_imports_that_would_compute_something_else_are_refused(change, message, tmp_path):
    pretrained(tmp_path, "llama")
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(PocketError, match=message):
        pocketlm.load(tmp_path)
