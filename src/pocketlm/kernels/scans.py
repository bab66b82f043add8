"""The recurrences that mixers call. States stay in float32, whatever the precision of the rest."""

from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from . import fused_scans, gpu, portable_scans
from .branches import forked
from .constants import constant
from .layout import NO_PARENT, Layout
from .ops import fuses, on_gpu, require
from .portable import widened
from .systems import System


def full_precision(x: Tensor) -> AbstractContextManager[None]:
    return torch.autocast(x.device.type, enabled=False)


def chosen_path(path: str, u: Tensor, layout: Layout) -> str:
    """A transform cannot reset inside a row, so rows that are not plain always take the scan."""
    if not layout.is_plain:
        return "scan"
    return path if path != "auto" else "scan" if u.is_cpu or u.shape[1] == 1 else "fft"


def state_space(
    u: Tensor, system: System, state: Tensor | None, layout: Layout, path: str = "auto"
) -> tuple[Tensor, Tensor]:
    """A system's outputs for inputs [batch, time, width], and its final state [batch, size]."""
    if layout.branches:
        return forked(lambda part, *rest: state_space(part, system, *rest), layout, u)
    size, width = system.write.shape
    recur = (
        gpu.recurrence_for(u, system)
        if on_gpu(u) and (path in ("auto", "scan") or not layout.is_plain)
        else None
    )
    path = "scan" if recur else chosen_path(path, u, layout)
    require(u.shape == (*layout.parent.shape, width), "the input and its layout")
    require(state is None or state.shape == (len(u), size), "the input and the state")
    if path == "scan" and not recur and fuses(u) and system.write.dtype == torch.float32:
        state = system.write.new_zeros(len(u), size) if state is None else state.float()
        return fused_scans.StateSpaceScan.apply(u.contiguous(), state, layout, *system)
    with full_precision(u):
        if path == "scan":
            y, state = portable_scans.scan(widened(u), system, state, layout, recur or portable_scans.doubled)
        else:
            spectral = portable_scans.fft_scan if path == "fft" else portable_scans.transfer_scan
            y, state = spectral(widened(u), system, state)
    return y.to(u.dtype), state


def _gated_by(layout: Layout, gates: Tensor) -> Tensor:
    """A new document keeps nothing, and padding changes nothing."""
    if layout.is_plain:
        return gates
    starts = (layout.parent == NO_PARENT)[..., None, None]
    padding = torch.arange(gates.shape[1], device=gates.device) > layout.last[:, None]
    gates = torch.where(starts, gates * constant([0.0, 0.0, 1.0], gates), gates)
    return torch.where(padding[..., None, None], constant([1.0, 0.0, 0.0], gates), gates)


def memory(
    qk: Tensor,
    v: Tensor,
    gates: Tensor,
    state: Tensor | None,
    layout: Layout,
    erases: bool,
    shifts: bool = True,
) -> tuple[Tensor, Tensor]:
    """See `cpu/memory.py`. Gates are [batch, time, heads, 3], and a state [batch, heads, size, depth]."""
    if layout.branches:
        return forked(partial(memory, erases=erases, shifts=shifts), layout, qk, v, gates)
    batch, time, heads, _ = gates.shape
    shape = (batch, heads, qk.shape[2] // (2 * heads), v.shape[2] // heads)
    gates = _gated_by(layout, widened(gates))
    state = gates.new_zeros(shape) if state is None else state.to(gates.dtype)
    expected = (batch, time, 2 * heads * shape[2]), (batch, time, heads * shape[3]), 3, shape
    require((qk.shape, v.shape, gates.shape[3], state.shape) == expected, "the inputs and the state")
    if on_gpu(v) and (kernel := gpu.memory_for(v, state, erases, shifts)):
        with full_precision(v):
            return kernel(qk, v, gates, state, erases)
    if fuses(qk) and fuses(v) and fuses(gates):
        return fused_scans.MemoryScan.apply(
            qk.contiguous(), v.contiguous(), gates.contiguous(), state.contiguous(), erases
        )
    with full_precision(v):
        y, state = portable_scans.chunked_memory_scan(widened(qk), widened(v), gates, state, erases)
    return y.to(v.dtype), state
