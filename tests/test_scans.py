"""Every path of every recurrence against a plain float64 loop: output, final state and all gradients."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketlm.kernels import ops, scans, systems
from pocketlm.kernels.layout import NO_PARENT, Layout
from pocketlm.kernels.portable_scans import transition_matrix
from pocketlm.nn import Dplr, DplrCore, Gamma, GammaCore

seeds = st.integers(0, 2**31)
lengths = st.sampled_from([1, 2, 31, 32, 33, 63, 64, 65, 130])


def looped(step, state, layout):
    """`step(state, token)` gives the next state and an output. Padding gives zeros."""
    outputs, shape = [], (-1, *[1] * (state.dim() - 1))
    for token in range(layout.parent.shape[1]):
        after, output = step(state * (layout.parent[:, token] != NO_PARENT).view(shape), token)
        state = torch.where((token <= layout.last).view(shape), after, state)
        outputs.append(output)
    return torch.stack(outputs, 1), state


def state_space_loop(u, system, state, layout):
    def step(h, token):
        h = h @ transition_matrix(system).T + u[:, token] @ system.write.T
        return h, h @ system.read.T + system.skip * u[:, token]

    return looped(step, state, layout)


def memory_loop(qk, v, gates, state, layout, erases):
    _, heads, size, depth = state.shape

    def step(memory, token):
        q, k = qk[:, token].view(-1, 2, heads, size, 1).unbind(1)
        value, (keep, shift, write) = (
            v[:, token].view(-1, heads, 1, depth),
            gates[:, token, ..., None, None].unbind(2),
        )
        value = value - keep * (k * memory).sum(2, keepdim=True) if erases else value
        moved = torch.cat([torch.zeros_like(memory[:, :, :1]), memory[:, :, :-1]], 2)
        memory = keep * memory + shift * moved + write * k * value
        return memory, (q * memory).sum(2).flatten(1)

    return looped(step, state, layout)


def layout_of(time, packed):
    if not packed:
        return Layout.plain(3, time, "cpu")
    return Layout.packed(
        torch.rand(3, time) < torch.tensor([[0.0], [0.1], [0.3]]), torch.tensor([time // 2, time, time - 1])
    )


def results(outputs, leaves, layout):
    y, final = outputs
    y = y * (torch.arange(y.shape[1]) <= layout.last[:, None])[..., None]
    generator = torch.Generator().manual_seed(0)
    pulls = [torch.randn(part.shape, generator=generator).bfloat16().to(part.dtype) for part in (y, final)]
    return [y, final, *torch.autograd.grad([y, final], leaves, pulls)]


def assert_all_close(actual, expected, tolerance):
    for got, want in zip(actual, expected, strict=True):
        assert (got.double() - want).abs().max() <= tolerance * max(want.abs().max(), 1)


CORES = {
    "euler": lambda width, size: GammaCore(width, size, "euler", False),
    "bilinear": GammaCore,
    "zoh": lambda width, size: GammaCore(width, size, "zoh"),
    "dplr": DplrCore,
    "dplr rank 3": lambda width, size: DplrCore(width, size, 3),
}


@pytest.mark.parametrize("path", ["scan", "portable scan", "fft", "transfer"])
@pytest.mark.parametrize("kind", CORES)
@settings(max_examples=10)
@given(
    seed=seeds,
    time=lengths,
    size=st.sampled_from([1, 5, 16, 34, 128]),
    packed=st.booleans(),
    lowered=st.booleans(),
)
def test_state_space_paths(path, kind, seed, time, size, packed, lowered):
    torch.manual_seed(seed)
    core, layout = CORES[kind](19, size), layout_of(time, packed)
    for weight in core.parameters():
        weight.data += torch.randn_like(weight) * (0.1 if weight.shape in [(19, size), (size, 19)] else 1.5)
    core.path = path.split()[-1]
    u, state = torch.randn(3, time, 19).to(torch.bfloat16 if lowered else torch.float32), torch.randn(3, size)
    leaves = [u.requires_grad_(), state.requires_grad_(), *core.parameters()]
    with ops.fused_kernels(path == "scan"), torch.autocast("cpu", enabled=lowered):
        outputs = core(u, state, layout)
    assert ("StateSpaceScan" in outputs[0].grad_fn.name()) == (path == "scan")
    assert outputs[1].dtype == torch.float32
    actual = results(outputs, leaves, layout)
    u, state, core = (
        u.detach().double().requires_grad_(),
        state.detach().double().requires_grad_(),
        core.double(),
    )
    expected = results(
        state_space_loop(u, core.system(), state, layout), [u, state, *core.parameters()], layout
    )
    assert_all_close(actual, expected, 1e-2 if lowered else 2e-3)
    assert_all_close(actual[1:2], expected[1:2], 2e-3 if "scan" not in path else 1e-4)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "portable"])
@pytest.mark.parametrize("erases", [True, False])
@given(
    seed=seeds,
    time=lengths,
    shape=st.sampled_from([(1, 1, 1), (2, 5, 19), (2, 16, 32)]),
    packed=st.booleans(),
    extreme=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_memory_paths(fused, erases, seed, time, shape, packed, extreme, dtype):
    torch.manual_seed(seed)
    (heads, size, depth), layout = shape, layout_of(time, packed)
    qk = torch.nn.functional.normalize(torch.randn(3, time, 2 * heads, size), dim=-1).flatten(2).to(dtype)
    step, write = (
        torch.rand(2, 3, time, heads).round() if extreme else torch.rand(2, 3, time, heads) ** 3
    ).unbind()
    inputs = [
        qk,
        torch.randn(3, time, heads * depth).to(dtype),
        torch.stack([1 - step, step, write], -1),
        torch.randn(3, *shape),
    ]
    leaves, exact = (
        [x.detach().to(kind or x.dtype).requires_grad_() for x in inputs] for kind in (None, torch.float64)
    )
    with ops.fused_kernels(fused):
        outputs = scans.memory(*leaves, layout, erases)
    assert ("MemoryScan" in outputs[0].grad_fn.name()) == fused
    expected = results(memory_loop(*exact, layout, erases), exact, layout)
    assert_all_close(results(outputs, leaves, layout), expected, 1e-4 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("method", ["euler", "bilinear", "zoh"])
@pytest.mark.parametrize(("raw", "step"), [(-50.0, 0.001), (math.log(math.expm1(0.03)), 0.03), (50.0, 0.1)])
def test_gamma_matrices_follow_their_definitions(method, raw, step):
    one = torch.eye(6, dtype=torch.float64)
    a, write = one.roll(1, 0).tril() - one, torch.randn(6, 4, dtype=torch.float64)
    middle, held = torch.linalg.inv(one - step * a / 2), torch.linalg.matrix_exp(step * a)
    transition, gain = {
        "euler": (one + step * a, step * one),
        "bilinear": (middle @ (one + step * a / 2), step * middle),
        "zoh": (held, torch.linalg.solve(a, held - one)),
    }[method]
    system = systems.gamma_system(np, method, write.numpy(), None, None, np.array([raw]))
    np.testing.assert_allclose(system.dense, transition, atol=1e-12)
    np.testing.assert_allclose(system.write, gain @ write, atol=1e-12)


@settings(max_examples=100)
@given(
    seed=seeds, size=st.integers(1, 70), rank=st.integers(1, 9), scale=st.sampled_from([0, 1, 10, 1e3, 1e30])
)
def test_dplr_is_stable_for_every_parameter_value(seed, size, rank, scale):
    torch.manual_seed(seed)
    core = DplrCore(2, size, rank)
    for weight in (core.log_rates, core.detuning, core.amplitudes):
        weight.data += scale * torch.randn_like(weight)
    system = core.system()
    assert torch.linalg.matrix_norm(transition_matrix(system).double(), 2) < 1
    assert not system.factors[2:][torch.from_numpy(systems.ternary_mask(size, rank) == 0)].any()
    assert core(torch.ones(1, 3000, 2))[0].isfinite().all()


def test_enhanced_gamma_starts_as_published_and_its_cheaper_modes_differ_only_at_inference():
    torch.manual_seed(0)
    mixer, x = Gamma(8, shift="none"), torch.randn(1, 20, 8)
    opening = torch.tensor(2.0).sigmoid()
    torch.testing.assert_close(
        mixer(x)[0], 0.1 * torch.nn.functional.gelu(mixer.core(x * opening)[0]) * opening
    )
    mixer.input_gate.weight.data.normal_()
    exact = mixer(x)[0]
    for mixer.stepping, gate in (("balanced", opening), ("lite", 1)):
        assert torch.equal(mixer.train()(x)[0], exact)
        torch.testing.assert_close(
            mixer.eval()(x)[0], 0.1 * torch.nn.functional.gelu(mixer.core(x * gate)[0]) * gate
        )


@pytest.mark.parametrize(("shift", "gains"), [("scalar", 1), ("channel", 8)])
def test_the_local_shift_adds_the_previous_input(shift, gains):
    mixer, x = Dplr(8, shift=shift), torch.randn(2, 5, 8)
    mixer.out.weight.data.zero_()
    assert mixer.shift.numel() == gains
    torch.testing.assert_close(mixer(x)[0], torch.nn.functional.pad(0.5 * x[:, :-1], (0, 0, 1, 0)))
