"""The recurrent mixers' parts of a program. They call the scans that training uses, on one sequence."""

from typing import Any

import numpy as np

from ..config.memory import NORM_EPS, GatedMemorySettings, LinearSettings, MemorySettings
from ..config.state_space import DplrSettings, GammaSettings, StateSpaceSettings
from ..kernels import systems
from ..kernels.cpu import activations, conv, memory, rotary, state_space
from .builder import CHUNK, Builder
from .mixers import add_conv, conv_input
from .program import ROWS


def _gate(
    builder: Builder, x: np.ndarray, logits: np.ndarray | None, activation: bool, purpose: str
) -> np.ndarray:
    if logits is None and not activation:
        return x
    out = builder.shared(purpose, *x.shape)
    builder.program.add(activations.gate, x, logits, out, ROWS, x.shape[1], activation or None)
    return out


def _add_core(builder: Builder, system: systems.System, u: np.ndarray) -> np.ndarray:
    width, size, *_ = sizes = systems.kernel_sizes(system)
    operands = [None if part is None else builder.placed(part) for part in systems.scan_operands(np, system)]
    state, states, y = (
        builder.state(size),
        builder.shared("states", CHUNK, size),
        builder.shared("core", CHUNK, width),
    )
    parents, scratch = (
        np.arange(CHUNK, dtype=np.int64) - 1,
        builder.scratch(state_space.scratch_size(width, size)),
    )
    builder.program.add(state_space.scan, u, *operands, parents, state, states, y, *scratch, 1, ROWS, *sizes)
    builder.program.add(state_space.keep_final_state, states, state, ROWS, size)
    return y


def _around_core(
    builder: Builder, name: str, settings: StateSpaceSettings, x: np.ndarray, system: systems.System
) -> np.ndarray:
    width, inner, program = x.shape[1], len(system.read), builder.program
    parts = settings.parts(width)
    z = builder.project(f"{name}.into", x, (inner,), False) if parts.projections else x

    def logits(gate: str, present: bool) -> np.ndarray | None:
        if not present or parts.stepping == "lite":
            return None
        if parts.stepping == "exact":
            return builder.project(f"{name}.{gate}", z, (inner,), True)
        return builder.placed(np.tile(builder.tensor(f"{name}.{gate}.bias", inner), (CHUNK, 1)))

    y = _add_core(
        builder, system, _gate(builder, z, logits("input_gate", parts.input_gate), False, "selected")
    )
    y = _gate(builder, y, logits("output_gate", parts.output_gate), parts.activation, "gated")
    if parts.mix and parts.stepping != "lite":
        y = builder.project(f"{name}.mix", y, (inner,), False)
    if parts.gain:
        program.add(activations.scale_channels, y, builder.tensor(f"{name}.gain", inner), ROWS, inner)
    if parts.projections:
        y = builder.project(f"{name}.out", y, (width,), False)
    if settings.shift != "none":
        taps = np.zeros((2, width), np.float32)
        taps[0] = builder.tensor(f"{name}.shift", 1 if settings.shift == "scalar" else width)
        recent = conv_input(builder, len(taps), width)
        program.add(conv.copy_rows, x, recent[1:], ROWS, width)
        program.add(activations.add_rows, y, add_conv(builder, recent, taps), ROWS, width, width)
    return y


def _core_tensors(
    builder: Builder, name: str, settings: StateSpaceSettings, skip: bool
) -> tuple[Any, Any, Any]:
    inner, size = settings.mixer_dim or builder.config.width, settings.state_size
    write, read = (
        builder.tensor(f"{name}.core.write", size, inner),
        builder.tensor(f"{name}.core.read", inner, size),
    )
    return write, read, builder.tensor(f"{name}.core.skip", inner) if skip else None


def gamma(builder: Builder, name: str, settings: GammaSettings, x: np.ndarray) -> np.ndarray:
    learned = settings.variant != "baseline"
    step = builder.tensor(f"{name}.core.raw_step", 1) if learned else None
    system = systems.gamma_system(
        np, str(settings.discretisation), *_core_tensors(builder, name, settings, learned), step
    )
    return _around_core(builder, name, settings, x, system)


def dplr(builder: Builder, name: str, settings: DplrSettings, x: np.ndarray) -> np.ndarray:
    rates, angles, detuning = [
        builder.tensor(f"{name}.core.{part}", (settings.state_size + 1) // 2)
        for part in ("log_rates", "angles", "detuning")
    ]
    amplitudes = builder.tensor(f"{name}.core.amplitudes", settings.rank, settings.state_size)
    system = systems.dplr_system(
        np, *_core_tensors(builder, name, settings, True), rates, angles, detuning, amplitudes
    )
    return _around_core(builder, name, settings, x, system)


def _add_scan(
    builder: Builder, settings: MemorySettings, qk: np.ndarray, v: np.ndarray, gates: np.ndarray, purpose: str
) -> np.ndarray:
    heads, size, _ = settings.shape
    depth, y = v.shape[1] // heads, builder.shared(purpose, *v.shape)
    scratch, sizes = builder.scratch(memory.scratch_size(size, depth)), (1, ROWS, heads, size, depth)
    builder.program.add(
        memory.memory_scan,
        qk,
        v,
        gates,
        builder.state(heads, size, depth),
        y,
        *scratch,
        *sizes,
        settings.ERASES or None,
    )
    return y


def _add_unit_heads(builder: Builder, x: np.ndarray, heads: int, gain: float) -> None:
    size = x.shape[1] // heads
    gains = np.full((2, size), gain, np.float32)
    builder.program.add(rotary.rotate, x, gains, None, builder.places, x, ROWS, heads, 0, size, NORM_EPS)


def gated_memory(builder: Builder, name: str, settings: GatedMemorySettings, x: np.ndarray) -> np.ndarray:
    (heads, size, depth), program, count = settings.shape, builder.program, len(settings.FIRST_LOGITS)
    keys, inner = heads * size, heads * depth
    recent = conv_input(builder, settings.taps, 2 * keys + inner)
    builder.linear(f"{name}.qkv", x.shape[1], (keys, keys, inner), False)(x, recent[-CHUNK:])
    qkv = add_conv(builder, recent, builder.tensor(f"{name}.taps", settings.taps, 2 * keys + inner))
    qk, v = builder.shared("qk", CHUNK, 2 * keys), builder.shared("v", CHUNK, inner)
    program.add(conv.split_rows, qkv, qk, v, ROWS, 2 * keys, inner)
    _add_unit_heads(builder, qk, 2 * heads, size**-0.5)
    logits, gates = (
        builder.project(f"{name}.gates", x, (heads * count,), True),
        builder.shared("opened", CHUNK, heads, 3),
    )
    program.add(
        memory.gates_of_logits, logits, np.array(settings.RULE, np.float32), gates, ROWS, heads, count
    )
    y = _add_scan(builder, settings, qk, v, gates, "recalled")
    _add_unit_heads(builder, y, heads, 1.0)
    y = _gate(builder, y, builder.project(f"{name}.output_gate", x, (inner,), False), False, "gated")
    return builder.project(f"{name}.out", y, (x.shape[1],), False)


def linear(builder: Builder, name: str, settings: LinearSettings, x: np.ndarray) -> np.ndarray:
    heads, size, depth = settings.shape
    qk, v = (
        builder.project(f"{name}.qk", x, (heads * size,) * 2, False),
        builder.project(f"{name}.v", x, (heads * depth,), False),
    )
    builder.program.add(memory.elu_plus_one, qk, ROWS, qk.shape[1])
    gates, ones = (
        np.tile(np.array(settings.RULE, np.float32), (CHUNK * heads, 1)),
        np.ones((CHUNK, heads), np.float32),
    )
    y, weights = (
        _add_scan(builder, settings, qk, v, gates, "recalled"),
        _add_scan(builder, settings, qk, ones, gates, "weights"),
    )
    builder.program.add(memory.divide_heads, y, weights, ROWS, heads, depth, NORM_EPS)
    return builder.project(f"{name}.out", y, (x.shape[1],), False)
