"""Each fused kernel against the portable operation in float64: outputs and every gradient."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pocketlm.kernels import ops, portable
from pocketlm.kernels.layout import Layout
from pocketlm.kernels.merging import merged
from pocketlm.kernels.portable import Heads
from pocketlm.kernels.portable_h4 import Geometry

seeds = st.integers(0, 2**31)
widths = st.sampled_from([1, 7, 16, 33, 64])
lengths = st.sampled_from([1, 2, 31, 32, 33, 70])
head_shapes = st.sampled_from([Heads(1, 1, 2), Heads(4, 2, 16), Heads(2, 2, 32), Heads(3, 1, 44)])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


def agree(operation, activations, weights=(), dtype=torch.float32):
    def run(inputs):
        inputs = [x.clone().requires_grad_() for x in inputs]
        outputs = operation(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        generator = torch.Generator().manual_seed(0)
        pulls = [torch.randn(y.shape, generator=generator).bfloat16().to(y.dtype) for y in outputs]
        return outputs[0].grad_fn.name(), [*outputs, *torch.autograd.grad(outputs, inputs, pulls)]

    inputs = [*(x.to(dtype) for x in activations), *weights]
    (path, actual), (reference_path, expected) = run(inputs), run([x.double() for x in inputs])
    assert path != reference_path, "the fused kernel did not run"
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    for got, want in zip(actual, expected, strict=True):
        assert (got.double() - want).abs().max() <= tolerance * max(want.abs().max(), 1)


def random_layout(time):
    starts = torch.rand(3, time) < torch.tensor([[0.0], [0.03], [0.4]])
    return Layout.packed(starts, torch.tensor([time, time, time // 2]))


@dtypes
@given(seed=seeds, width=widths, time=lengths, centred=st.booleans())
def test_add_norm(dtype, seed, width, time, centred):
    torch.manual_seed(seed)
    stream, update, weight = torch.randn(2, time, width), torch.randn(2, time, width), torch.randn(width)
    weights = [stream + 1, weight, *[torch.randn(width)] * centred]
    agree(lambda u, s, w, b=None: ops.add_norm(s, u, w, b, 0.01, 0), [update], weights, dtype)


def test_dropout_keeps_its_share_and_its_mask_for_the_backward_pass():
    update = torch.ones(64, 500, requires_grad=True)
    first, _ = ops.add_norm(None, update, torch.ones(500), None, 1e-5, 0.25)
    second, _ = ops.add_norm(None, update, torch.ones(500), None, 1e-5, 0.25)
    first.sum().backward()
    assert torch.equal(update.grad, first)
    assert first.mean().item() == pytest.approx(1, abs=0.02)
    dropped = first == 0
    for other in (second == 0, dropped.roll(1, 0), dropped.roll(1, 1)):
        assert (dropped & other).float().mean().item() == pytest.approx(0.25**2, abs=0.01)


@dtypes
@given(seed=seeds, width=widths, scale=st.sampled_from([1, 100]))
def test_swiglu(dtype, seed, width, scale):
    torch.manual_seed(seed)
    agree(ops.swiglu, [scale * torch.randn(2, 5, 2 * width)], dtype=dtype)


@dtypes
@given(seed=seeds, width=widths, time=lengths, taps=st.integers(2, 5))
def test_gated_conv(dtype, seed, width, time, taps):
    torch.manual_seed(seed)
    layout, bcx, weight = random_layout(time), torch.randn(3, time, 3 * width), torch.randn(taps, width)
    agree(lambda x, w: ops.gated_conv(x, w, layout, None), [bcx], [weight], dtype)


@pytest.mark.parametrize(("normed", "base"), [(True, 1e4), (False, 1e4), (True, None)])
@given(seed=seeds, heads=head_shapes, time=lengths)
def test_rotate(normed, base, seed, heads, time):
    torch.manual_seed(seed)
    layout, qkv = random_layout(time), torch.randn(3, time, (heads.queries + 2 * heads.keys) * heads.size)
    gains = [torch.randn(2, heads.size)] if normed else []
    agree(lambda x, g=None: ops.rotate(x, g, heads, layout, None, base, 1e-2), [qkv], gains)


@dtypes
@given(seed=seeds, heads=head_shapes, time=lengths, scale=st.sampled_from([1, 3]))
def test_attend(dtype, seed, heads, time, scale):
    torch.manual_seed(seed)
    layout, qkv = random_layout(time), torch.randn(3, time, (heads.queries + 2 * heads.keys) * heads.size)
    agree(lambda x: ops.attend(x, heads, layout, None), [scale * qkv], dtype=dtype)


@dtypes
@given(seed=seeds, classes=widths, scale=st.sampled_from([1, 50]))
def test_cross_entropy(dtype, seed, classes, scale):
    torch.manual_seed(seed)
    targets = torch.randint(-1, classes, (2, 9))
    agree(lambda x: ops.cross_entropy(x, targets), [scale * torch.randn(2, 9, classes)], dtype=dtype)


@given(seed=seeds, width=widths)
def test_roundings(seed, width):
    torch.manual_seed(seed)
    agree(ops.round_activations, [torch.randn(3, width) * torch.tensor([[0.0], [1.0], [1e4]])])
    agree(lambda w: ops.round_weights(w, (2, 3)), [torch.randn(5, width)])


def test_roundings_follow_the_bitlinear_definition():
    trits, scale = portable.ternarise(torch.tensor([[0.1, -0.9], [2.0, 1.0]]))
    assert (trits.tolist(), scale.item()) == ([[0, -1], [1, 1]], pytest.approx(1))
    assert ops.round_activations(torch.tensor([[254.0, 3.1, -0.9]])).tolist() == [[254, 4, 0]]


def test_shapes_and_targets_are_checked_before_a_kernel_runs():
    with pytest.raises(ValueError, match="logits and targets"):
        ops.cross_entropy(torch.zeros(2, 5), torch.tensor([1, 5]))
    with pytest.raises(ValueError, match="layout"):
        ops.attend(torch.zeros(1, 9, 6), Heads(1, 1, 2), Layout.plain(1, 8, "cpu"), None)


def test_the_portable_path_can_be_forced():
    x = torch.randn(2, 4, requires_grad=True)
    with ops.fused_kernels(False):
        assert "SwiGLU" not in ops.swiglu(x).grad_fn.name()
    assert "SwiGLU" in ops.swiglu(x).grad_fn.name()


@dtypes
@given(seed=seeds, width=widths, time=lengths, taps=st.integers(2, 5))
def test_short_conv(dtype, seed, width, time, taps):
    torch.manual_seed(seed)
    layout, x, weight = random_layout(time), torch.randn(3, time, width), torch.randn(taps, width)
    agree(lambda x, w: ops.short_conv(x, w, layout, None), [x], [weight], dtype)


@pytest.mark.parametrize(("gated", "gelu"), [(True, True), (True, False), (False, True)])
@given(seed=seeds, width=widths, scale=st.sampled_from([1, 30]))
def test_gate(gated, gelu, seed, width, scale):
    torch.manual_seed(seed)
    agree(lambda x, logits=None: ops.gate(x, logits, gelu), list(scale * torch.randn(1 + gated, 3, 5, width)))


@dtypes
@given(seed=seeds, time=lengths, heads=st.integers(1, 3), size=widths, sharpness=st.sampled_from([1, 30]))
def test_attend_on_sphere(dtype, seed, time, heads, size, sharpness):
    torch.manual_seed(seed)
    layout, qkv, roots = random_layout(time), torch.randn(3, time, heads * (8 + size)), torch.randn(4, 4)
    weights = [
        torch.eye(4) + 0.2 * torch.randn(heads, 4, 4),
        torch.randn(heads, 16),
        sharpness * torch.rand(heads),
    ]
    agree(lambda x, *w: ops.attend_on_sphere(x, Geometry(*w, roots), layout, None), [qkv], weights, dtype)


@dtypes
@given(seed=seeds, depth=st.sampled_from([1, 15, 16, 17, 64, 65]), heads=head_shapes)
def test_attend_on_a_trie(dtype, seed, depth, heads):
    torch.manual_seed(seed)
    windows = torch.tensor(sorted((torch.rand(12, depth) < 0.1).long().tolist()))
    tokens, layout, _ = merged(windows.numpy(), 3 * depth, torch.device("cpu"))
    qkv = torch.randn(*tokens.shape, (heads.queries + 2 * heads.keys) * heads.size)
    agree(lambda x: ops.attend(x, heads, layout, None), [qkv], dtype=dtype)
