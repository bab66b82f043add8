"""GGUF files in the real llama.cpp. `make test-llama` builds it."""

import numpy as np
import pytest
import torch
from conftest import prose
from exports import GRAPHS, IDS, TEXTS, TOKENIZERS, logits_of, relative_error, saved_with
from torch.nn.functional import cross_entropy

import pocketlm
from pocketlm.formats.reader import read_model
from pocketlm.nn.weights import backbone_of

llama_cpp = pytest.importorskip("llama_cpp")


def exported(folder, **options):
    result = pocketlm.export(folder, folder / "model.gguf", format="gguf", **options)
    exact = {"type_k": 0, "type_v": 0, "n_ctx": 256, "logits_all": True, "n_threads": 1, "n_threads_batch": 1}
    return llama_cpp.Llama(result["out"], verbose=False, **exact), result


def their_logits(llama, ids=IDS):
    llama.reset()
    llama.eval(ids[:-3].tolist())
    for token in ids[-3:].tolist():  # through the cache too
        llama.eval([token])
    return llama.scores[: len(ids)].copy()


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_token_ids(kind, tmp_path):
    _, tokenizer = saved_with(tmp_path, kind)
    llama, _ = exported(tmp_path)
    for text in TEXTS:
        ids = tokenizer.encode(text).tolist()
        assert llama.tokenize(text.encode()) == [tokenizer.end_of_text, *ids]
        assert llama.detokenize(ids) == text.encode()


@pytest.mark.parametrize("graph", GRAPHS)
def test_float_logits(graph, tmp_path):
    model, _ = saved_with(tmp_path, **GRAPHS[graph])
    llama, result = exported(tmp_path)
    assert result["graph"] == graph.partition(",")[0]
    assert relative_error(their_logits(llama), logits_of(model)) < 1e-4


@pytest.mark.parametrize(
    ("dtype", "width", "error"), [("f16", 64, 5e-3), ("q8_0", 64, 0.1), ("q8_0", 40, 5e-3)]
)
def test_smaller_float_types(dtype, width, error, tmp_path):
    model, _ = saved_with(tmp_path, width=width)
    assert 1e-5 < relative_error(their_logits(exported(tmp_path, dtype=dtype)[0]), logits_of(model)) < error


@pytest.mark.parametrize(("width", "kind"), [(256, "TQ2_0"), (96, "Q4_0"), (40, "F16")])
def test_a_trained_ternary_model(width, kind, corpus, tmp_path):
    shape = {"width": width, "layers": 2, "batch_size": 4, "vocab_size": 300}
    pocketlm.train(corpus, tmp_path, steps=100, ternary=True, context=128, set=shape)
    (llama, result), stored = exported(tmp_path), read_model(tmp_path)
    assert result["types"]["blk.0.ffn_up.weight"] == kind
    rows = stored.tokenizer.encode(prose(1500, seed=1))[: 8 * 129].reshape(8, 129)
    ours = np.concatenate([logits_of(backbone_of(stored), row[:-1]) for row in rows])
    theirs = np.concatenate([their_logits(llama, row[:-1]) for row in rows])
    losses = [
        cross_entropy(torch.tensor(x), torch.tensor(rows[:, 1:]).long().flatten()) for x in (ours, theirs)
    ]
    assert abs(losses[0] - losses[1]) < 0.01 and (ours.argmax(1) == theirs.argmax(1)).mean() >= 0.98
