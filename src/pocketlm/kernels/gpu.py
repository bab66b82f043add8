"""Triton kernels, each used only after it has matched the portable path on this device, at these sizes."""

import functools
import importlib.util
import logging
import os
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..config.mixers import imported
from . import portable, portable_h4, portable_scans
from .layout import Layout
from .systems import System

_LARGEST_DENSE, _LARGEST_STATE, _WIDEST_HEAD, _WIDEST_ROW = 128, 1024, 128, 2**14  # that registers hold
_UNCUT = f"{__package__}.cuda.state_space:LONGEST_UNCUT"
_TIME = 75  # of a trial: more than one block of every kernel, and not a whole number of them

ran: ContextVar[set[str] | None] = ContextVar("ran", default=None)  # collects the kernels' names
refusals: dict[str, str] = {}
_verdicts: dict[Hashable, bool] = {}
log = logging.getLogger(__name__)


@functools.cache
def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def applies(x: Tensor) -> bool:
    """Triton's interpreter runs the kernels on CPU tensors."""
    on_gpu = x.is_cuda or (x.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")
    return on_gpu and x.dtype in (torch.float32, torch.bfloat16) and x.numel() > 0 and _installed("triton")


def _results(function: Callable[..., Any], inputs: Sequence[Any], exact: bool) -> list[Tensor]:
    """The outputs, and the gradients of a fixed mix of them. The `exact` ones are float64, on the CPU."""

    def prepared(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        x = x.detach().cpu() if exact else x.detach()
        return (x.double() if exact else x).requires_grad_() if x.is_floating_point() else x

    inputs = list(map(prepared, inputs))
    outputs = found if isinstance(found := function(*inputs), tuple) else (found,)
    mixed: Any = sum((out * torch.arange(out.numel()).cos().view(out.shape).to(out)).sum() for out in outputs)
    leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    return [
        x.detach().double().cpu()
        for x in (*outputs, *torch.autograd.grad(mixed, leaves, materialize_grads=True))
    ]


def difference(fast: Callable[..., Any], reference: Callable[..., Any], inputs: Sequence[Any]) -> float:
    """The largest relative error among the outputs and gradients."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(inputs[0].device.type, enabled=False),
    ):
        pairs = zip(_results(fast, inputs, False), _results(reference, inputs, True), strict=True)
        return float(torch.stack([(a - b).norm() / (b.norm() + 1e-30) for a, b in pairs]).max())


def _trusted(
    name: str, like: Tensor, sizes: Hashable, trial: Callable[[], float], tolerance: float = 1e-3
) -> bool:
    if (key := (name, like.device, like.dtype, sizes)) not in _verdicts:
        try:
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                torch.default_generator.manual_seed(0)
                error = trial()
            reason = (
                "" if error <= (tolerance if like.dtype == torch.float32 else 0.03) else f"off by {error:.1e}"
            )
        except Exception as failure:  # whatever stops a kernel on this device is a reason not to use it
            reason = f"{type(failure).__name__}: {str(failure).strip().splitlines()[-1:]}"
        _verdicts[key] = not reason
        if reason:
            refusals[name] = reason
            log.warning("The GPU kernel %s failed its check (%s), so a slower path runs.", name, reason)
    if _verdicts[key] and (names := ran.get()) is not None:
        names.add(name)
    return _verdicts[key]


def _kernel(path: str) -> Callable[..., Any]:
    return imported(f"{__package__}.cuda.{path}")


def _packed(time: int) -> Layout:
    """A plain row, and one of three documents."""
    starts = torch.zeros(2, time, dtype=torch.bool)
    starts[1, [3, time // 2]] = True
    return Layout.packed(starts)


def _moved(inputs: Sequence[Any], like: Tensor) -> list[Any]:
    return [x.to(like.device) if isinstance(x, Tensor) else x for x in inputs]


def round_activations(x: Tensor) -> Tensor:
    def trial() -> float:
        sample = [torch.randn(5, x.shape[-1]).to(x)]
        return difference(_kernel("quantise:round_activations"), portable.round_activations, sample)

    if x.shape[-1] <= _WIDEST_ROW and _trusted("round_activations", x, x.shape[-1], trial):
        return _kernel("quantise:round_activations")(x)
    return portable.round_activations(x)


def round_weights(weight: Tensor, parts: tuple[int, ...]) -> Tensor:
    def trial() -> float:
        # Kept clear of the threshold, where the order of a sum could turn a trit.
        sample = torch.randn(weight.shape).round() * 0.7
        return difference(
            _kernel("quantise:round_weights"), portable.round_weights, [sample.to(weight), parts]
        )

    if weight.dtype == torch.float32 and _trusted("round_weights", weight, (weight.shape, parts), trial):
        return _kernel("quantise:round_weights")(weight, parts)
    return portable.round_weights(weight, parts)


def _states(x: Tensor, transition: Tensor, depth: Tensor, dense: bool, fast: bool) -> Tensor:
    matrix = (
        transition
        if dense
        else portable_scans.transition_matrix(System(None, None, None, factors=transition))
    )
    if not fast:
        return portable_scans.doubled(x, matrix, depth)
    return _kernel("state_space:recurrence")(x, matrix, None if dense else transition.detach(), depth)


def recurrence_for(u: Tensor, system: System) -> Callable[..., Tensor] | None:
    """A stand-in for `portable_scans.doubled`, if a kernel can be one."""
    dense, size = system.factors is None, len(system.write)
    transition = (system.dense if dense else system.factors).detach()
    if size > (_LARGEST_DENSE if dense else _LARGEST_STATE) or transition.dtype != torch.float32:
        return None
    cut = u.shape[1] > imported(_UNCUT)

    def trial() -> float:
        time = _TIME + cut * imported(_UNCUT)
        slow = torch.nn.init.orthogonal_(torch.empty(size, size)) * 0.998
        if not dense:
            turn = torch.rand(size // 2).repeat_interleave(2)
            turn, signs = functional.pad(turn, (0, size % 2)), 2 * (torch.arange(size) % 2) - 1
            low = 0.1 * functional.normalize(torch.randn(len(transition) - 2, size))
            slow = torch.cat([0.998 * torch.stack([turn.cos(), signs * turn.sin()]), low])
        sample = _moved([torch.randn(2, time, size), slow, _packed(time).depth, dense], u)
        return difference(
            functools.partial(_states, fast=True), functools.partial(_states, fast=False), sample
        )

    if not _trusted("state_space", transition, (transition.shape, dense, cut), trial):
        return None
    factors = None if dense else transition
    return lambda x, matrix, depth: _kernel("state_space:recurrence")(x, matrix, factors, depth)


def memory_for(v: Tensor, state: Tensor, erases: bool, shifts: bool) -> Callable[..., Any] | None:
    """A stand-in for `portable_scans.chunked_memory_scan`, if a kernel can be one."""
    _, heads, size, depth = state.shape

    def trial(kernel: str) -> float:
        qk = functional.normalize(torch.randn(2, _TIME, 2 * heads, size), dim=-1).flatten(2)
        gates = torch.rand(2, _TIME, heads, 3) * torch.tensor([0.5, 0.25, 1]) + torch.tensor([0.25, 0, 0])
        sample = [
            qk.to(v),
            torch.randn(2, _TIME, heads * depth).to(v),
            gates,
            torch.randn(2, heads, size, depth),
        ]
        used = torch.tensor([1.0, shifts, 1.0])
        fast, reference = (
            lambda qk, v, gates, state, scan=scan: scan(qk, v, gates * used.to(gates), state, erases)
            for scan in (_kernel(kernel), portable_scans.chunked_memory_scan)
        )
        return difference(fast, reference, _moved(sample, v))

    borrowed = not shifts and v.dtype == torch.bfloat16 and v.shape[1] > 1 and depth > 1 and _installed("fla")
    candidates = {"fla": "borrowed:memory"} if borrowed else {}
    for name, kernel in (candidates | ({"memory": "memory:memory"} if size <= _WIDEST_HEAD else {})).items():
        if _trusted(name, v, (heads, size, depth, erases, shifts), functools.partial(trial, kernel)):
            return _kernel(kernel)
    return None


def _attend_densely(queries: Tensor, keys: Tensor, values: Tensor, end: Tensor) -> Tensor:
    places = torch.arange(end.shape[1])
    seen = (places <= places[:, None]) & (places[:, None] < end[:, None, None])
    return portable_h4.mix(queries, keys, values, seen)


def attend_on_sphere(qkv: Tensor, geometry: portable_h4.Geometry, layout: Layout) -> Tensor:
    size = qkv.shape[-1] // len(geometry.nudge) - 8

    def trial() -> float:
        points = [torch.randn(2, 2, _TIME, 5) for _ in range(2)]
        sample = _moved([*points, torch.randn(2, 2, _TIME, size).to(qkv), _packed(_TIME).end], qkv)
        return difference(_kernel("h4:attend"), _attend_densely, sample)

    if size > _WIDEST_HEAD or not _trusted("h4", qkv, size, trial):
        return portable_h4.attend(qkv, geometry, layout, None)
    queries, keys, values = portable_h4.placed(qkv, geometry, None)
    return _kernel("h4:attend")(queries, keys, values.to(qkv.dtype), layout.end).transpose(1, 2).flatten(2)
