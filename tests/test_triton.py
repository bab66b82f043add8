"""The Triton kernels against float64: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import random_model

from pocketlm.config.training import TrainingConfig
from pocketlm.kernels import gpu, ops, portable, scans
from pocketlm.kernels.layout import Layout
from pocketlm.nn import DplrCore, GammaCore
from pocketlm.training.machine import Machine

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
runs = pytest.mark.skipif(DEVICE.type == "cpu" and not INTERPRETED, reason="run by test_in_the_interpreter")
DTYPES = (
    [torch.float32, torch.bfloat16] if DEVICE.type == "cuda" else [torch.float32]
)  # NumPy has no bfloat16


@pytest.fixture(autouse=True)
def loop_bounds(monkeypatch):
    """Triton 3.6's interpreter calls int() on arrays of one element, which NumPy 2.4 refuses."""
    if INTERPRETED:
        interpreter = pytest.importorskip("triton.runtime.interpreter")
        patch = interpreter._patch_lang_tensor

        def patch_further(tensor, *scope):
            patch(tensor, *scope)
            tensor.__index__ = lambda self: int(self.handle.data.item())

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_further)


@pytest.fixture
def ran(monkeypatch):
    """The kernels that a test has run. The interpreter is too slow to check each one twice."""
    torch.manual_seed(0)
    if INTERPRETED:
        monkeypatch.setattr(gpu, "_TIME", 5)
    token = gpu.ran.set(names := set())
    yield names
    gpu.ran.reset(token)
    assert not gpu.refusals


def layout_of(time, device):
    starts = torch.zeros(2, time, dtype=torch.bool)
    starts[1, [time // 3, time // 2]] = True
    return Layout.packed(starts.to(device), torch.tensor([time, max(1, time - 2)], device=device))


def error_of(function, *inputs):
    """`function` takes the portable path by itself on the reference's float64."""
    return gpu.difference(function, function, [x.to(DEVICE) for x in inputs])


@runs
@pytest.mark.parametrize(
    ("kind", "size", "time"),
    [
        ("dplr", 16, 1),
        ("dplr", 5, 21),
        ("rank 3", 6, 21),
        ("gamma", 7, 21),
        ("gamma", 1, 8),
    ],
)
def test_state_space(kind, size, time, ran, monkeypatch):
    monkeypatch.setattr("pocketlm.kernels.cuda.state_space.LONGEST_UNCUT", 8)
    monkeypatch.setattr("pocketlm.kernels.cuda.state_space.CHUNK", 4)
    core = GammaCore(3, size) if kind == "gamma" else DplrCore(3, size, int(kind[5:] or 1))
    names, weights = zip(*core.state_dict().items(), strict=True)

    def run(u, state, *weights):
        arguments = (u, state, layout_of(time, u.device))
        return torch.func.functional_call(core, dict(zip(names, weights, strict=True)), arguments)

    weights = [weight + 0.3 * torch.randn_like(weight) for weight in weights]
    assert error_of(run, torch.randn(2, time, 3), torch.randn(2, size), *weights) < 1e-3
    assert ran == {"state_space"}


@runs
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("erases", "size", "depth", "time"), [(False, 16, 3, 33), (True, 5, 17, 4), (True, 1, 1, 1)]
)
def test_memory(erases, size, depth, time, dtype, ran):
    def run(qk, v, gates, state):
        return scans.memory(qk, v, gates, state, layout_of(time, v.device), erases)

    heads = 1 if time > 32 else 2
    qk, v = 0.3 * torch.randn(2, time, 2 * heads * size), torch.randn(2, time, heads * depth)
    inputs = (
        qk.to(dtype),
        v.to(dtype),
        0.5 * torch.rand(2, time, heads, 3),
        torch.randn(2, heads, size, depth),
    )
    assert error_of(run, *inputs) < (1e-4 if dtype == torch.float32 else 0.03)
    assert ran == {"memory"}


@runs
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("time", "size"), [(1, 16), (64, 3), (65, 32), (150, 20)])
def test_h4(time, size, dtype, ran):
    def run(qkv, *geometry):
        return ops.attend_on_sphere(
            qkv, ops.portable_h4.Geometry(*geometry), layout_of(time, qkv.device), None
        )

    qkv = torch.randn(2, time, 2 * (8 + size)).to(dtype)
    geometry = (torch.randn(2, 4, 4), torch.randn(2, 16), torch.tensor([1.0, 30.0]), torch.randn(4, 4))
    if time == 1:  # the scores have no gradient to compare
        assert torch.allclose(run(*(x.to(DEVICE) for x in (qkv, *geometry))).cpu(), qkv[..., 16:])
    else:
        assert error_of(run, qkv, *geometry) < (1e-3 if dtype == torch.float32 else 0.05)
    assert ran == {"h4"}


@runs
@pytest.mark.parametrize("width", [1, 50, 700])
def test_quantisers(width, ran):
    x = torch.randn(7, width) * torch.tensor([0, 1e-3, 1, 1, 1, 1, 1e3])[:, None]
    assert error_of(ops.round_activations, x) < 1e-4
    assert error_of(lambda weight: ops.round_weights(weight, (3, 4)), torch.randn(7, width)) < 1e-5
    assert ran == {"round_activations", "round_weights"}


@runs
def test_a_result_names_the_kernels_that_ran(ran):
    model = random_model(mixer="dplr,selective,h4", layers=3, width=16, ternary=True).to(DEVICE)
    machine = Machine.for_run(TrainingConfig(precision="float32"), DEVICE)
    with machine.forward_pass():
        model(torch.ones(1, 3, dtype=torch.long, device=DEVICE))
    assert "+triton(h4,memory,round_activations,round_weights,state_space)/" in machine.name


@runs
@pytest.mark.parametrize("fault", [lambda x: x * 1.01, lambda x: x * torch.nan, lambda x: 1 / 0])
def test_a_faulty_kernel_is_never_used(fault, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "_verdicts", {})
    monkeypatch.setattr(gpu, "refusals", {})
    monkeypatch.setattr("pocketlm.kernels.cuda.quantise.round_activations", fault)
    x = torch.randn(3, 8, device=DEVICE)
    assert torch.equal(ops.round_activations(x), portable.round_activations(x))
    assert "round_activations failed its check" in caplog.text


def elsewhere(*command, **environment):
    """Triton chooses between interpreting and compiling when it is imported."""
    if not gpu._installed("triton"):
        pytest.skip("Triton is not installed")
    here = Path(__file__).parent
    done = subprocess.run(
        [sys.executable, *command], cwd=here, env=os.environ | environment, capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-6000:]
    return done.stdout.decode()


@pytest.mark.skipif(DEVICE.type == "cuda" or INTERPRETED, reason="the tests above run directly")
def test_in_the_interpreter():
    summary = elsewhere("-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, TRITON_INTERPRET="1")
    assert "passed, 2 skipped" in summary


@pytest.mark.skipif(DEVICE.type == "cuda" or INTERPRETED, reason="it needs Triton's compiler, and no GPU")
def test_every_kernel_compiles_for_ampere_and_hopper():
    built = set(elsewhere("compile_kernels.py").split())
    kernels = ["state_space._scan", "memory._forward", "memory._backward", "h4._forward", "h4._backward"]
    kernels += ["quantise._round_row", "quantise._round_matrix"]
    assert built == {f"{kernel}@sm_{version}" for kernel in kernels for version in (80, 90)}
