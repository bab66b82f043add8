import numpy as np
import pytest
import torch
from conftest import random_model, saved
from torch.testing import assert_close

import pocketlm
from pocketlm.config.overrides import build_run, with_preset
from pocketlm.nn import Backbone, BitLinear, Layout
from pocketlm.nn.engine import TorchEngine

OPTIONS = [
    {"norm": "layer", "feed_forward": "gelu", "bias": True, "added_positions": "learned"},
    {
        "feed_forward": "relu",
        "tied": False,
        "bias": True,
        "added_positions": "sinusoidal",
        "embedding_scale": 3,
    },
    {"feed_forward": "none", "width": 6},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_every_option_runs_the_same_stepped_and_in_the_runtime(options, tmp_path):
    model, tokens = random_model(**options), np.random.default_rng(0).integers(257, size=50)
    inputs = torch.from_numpy(tokens)[None]
    first, state = model(inputs[:, :20])
    assert_close(
        torch.cat([first, model(inputs[:, 20:], state)[0]], 1), model(inputs)[0], atol=1e-4, rtol=1e-4
    )
    runtime = pocketlm.load(saved(model, tmp_path)).engine
    assert runtime.name == "numba/float32"
    assert_close(runtime.score([tokens]), TorchEngine(model).score([tokens]), atol=1e-4, rtol=1e-4)


def test_added_positions_restart_in_each_packed_document():
    model, tokens = random_model(added_positions="learned"), torch.randint(257, (1, 12))
    packed = model(tokens, None, Layout.packed(torch.arange(12)[None] == 7))[0]
    assert_close(packed[:, 7:], model(tokens[:, 7:])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("head", "pooling"), [("class", "last"), ("embedding", "mean"), ("regression", "mean")]
)
def test_pooled_heads_on_continuous_input_ignore_padding(head, pooling):
    model, x = random_model(input_features=3, head=head, outputs=5, pooling=pooling), torch.randn(2, 9, 3)
    pooled = model(x, None, Layout.padded(torch.tensor([9, 4]), 9))[0]
    assert_close(pooled[1:], model(x[1:, :4])[0], atol=1e-4, rtol=1e-4)
    assert pooled.shape == (2, 5)
    assert torch.allclose(pooled.norm(dim=1), torch.ones(2)) == (head == "embedding")


def test_bitlinear_scales_each_matrix_and_passes_gradients_straight_through():
    layer, x = BitLinear(2, (1, 1)), torch.tensor([[127.0, 10.2]], requires_grad=True)
    layer.weight.data = torch.tensor([[3.5, 0.5], [-0.1, 0.1]])
    y = layer(x)
    y.sum().backward()
    assert_close(y, torch.tensor([[2 * 127.0, 0.1 * (10 - 127)]]))
    assert_close(x.grad, torch.tensor([[1.9, 0.1]]))
    assert_close(layer.weight.grad, torch.tensor([[127.0, 10.0]] * 2))


def test_llama_24m_is_the_plain_llama_graph():
    config = build_run(with_preset({"preset": "llama-24m"})).model
    with torch.device("meta"):
        model = Backbone(config)
    assert (
        sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, BitLinear)) == 24_117_248
    )
    assert model.parameter_count() == 24_117_248 + 6016 * 512 + 17 * 512
