"""`doctor`: each backend is run and compared with a reference, not just detected."""

import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import torch

from ..config.model import ModelConfig
from ..data.tokenizer_kinds import make_tokenizer
from ..kernels import gpu, ops
from ..kernels.cpu import target
from ..kernels.cpu.kernel import cache_folder
from ..kernels.cpu.launch import openmp_of
from ..nn import Backbone
from ..nn.devices import why_unavailable
from ..nn.engine import TorchEngine
from ..nn.weights import stored_of
from ..runtime.engine import CompiledEngine
from ..threads import usable_threads
from ..training.machine import Machine, native_bfloat16

_MIXERS = ("conv", "attention", "gamma", "dplr", "delta", "h4")  # between them they use every kind of kernel
_TOKENS = np.arange(40) * 37 % 257


class _Unavailable(Exception):
    pass


def _model(ternary: bool = False) -> Backbone:
    torch.manual_seed(0)
    model = Backbone(ModelConfig(width=32, layers=len(_MIXERS), mixer=_MIXERS, context=64, ternary=ternary))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # branches start at zero, which would hide their faults
    return model


def _require_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise _Unavailable(f"its results are off by {error:.1e}; please report this")


def _gradients(machine: Machine) -> np.ndarray:
    model, tokens = _model().to(machine.device), torch.tensor(_TOKENS, device=machine.device)[None]
    with machine.forward_pass():
        loss = ops.cross_entropy(model(tokens[:, :-1])[0], tokens[:, 1:]).mean()
    return (
        torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])
        .cpu()
        .numpy()
    )


def _training(kind: str, lowered: bool) -> str:
    if reason := why_unavailable(kind):
        raise _Unavailable(reason)
    device = torch.device(kind)
    if lowered and not native_bfloat16(device):
        raise _Unavailable("the hardware has no bfloat16 products, so training uses float32")
    reference = _gradients(Machine(torch.device("cpu"), torch.float32, False, False))
    machine = Machine(device, torch.bfloat16 if lowered else torch.float32, kind != "mps", False)
    _require_close(_gradients(machine), reference, 0.05 if lowered else 1e-3)
    if kind != "cpu":
        with machine.forward_pass():  # the quantisers check themselves
            _model(True).to(device)(torch.tensor(_TOKENS, device=device)[None])
        return "; ".join([machine.name, *(f"{name} is refused: {why}" for name, why in gpu.refusals.items())])
    return "Numba kernels on " + (
        "PyTorch's OpenMP threads" if openmp_of(torch._C.__file__) else "threads of their own"
    )


def _runtime(ternary: bool) -> str:
    model = _model(ternary)
    engine = CompiledEngine(stored_of(model))
    _require_close(
        engine.score([_TOKENS])[0][0], TorchEngine(model).score([_TOKENS])[0][0], 5e-3 if ternary else 1e-4
    )
    if not ternary:
        return f"vectors of {target.LANES} floats"
    names = list(target.INTEGER_DOTS)
    passed_over = names[: names.index(target.INTEGER_DOT)]
    return target.INTEGER_DOT + (f"; the CPU lacks {', '.join(passed_over)}" if passed_over else "")


def _sentencepiece() -> str:
    return f"{len(make_tokenizer('sentencepiece', ['a small text'], 300))} tokens trained"


def _checked(check: Callable[[], str]) -> dict[str, Any]:
    try:
        with torch.random.fork_rng(devices=[]):
            return {"runs": True, "detail": check()}
    except Exception as error:  # whatever stops a backend is the finding
        return {"runs": False, "detail": str(error).strip().partition("\n")[0] or type(error).__name__}


def doctor() -> dict[str, Any]:
    """Which backends really run here, and why the others don't."""
    checks: dict[str, Callable[[], str]] = {
        "runtime float": partial(_runtime, False),
        "runtime ternary": partial(_runtime, True),
        "train cpu float32": partial(_training, "cpu", False),
        "train cpu bfloat16": partial(_training, "cpu", True),
        "train cuda float32": partial(_training, "cuda", False),
        "train cuda bfloat16": partial(_training, "cuda", True),
        "train mps float32": partial(_training, "mps", False),
        "sentencepiece": _sentencepiece,
    }
    return {
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in ("pocketlm", "torch", "numba")},
        "machine": f"{platform.system()} {platform.machine()}",
        "threads": usable_threads(None),
        "kernel_cache": str(cache_folder()),
        "backends": {name: _checked(check) for name, check in checks.items()},
    }
