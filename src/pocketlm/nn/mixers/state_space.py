"""Time-invariant state-space mixers: Gamma and DPLR. docs/mixers.md has the mathematics."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...config.state_space import DplrSettings, GammaSettings, StateSpaceSettings
from ...kernels import ops, scans, systems
from ...kernels.layout import Layout
from ...kernels.portable import last_rows, widened
from ..linear import StackedLinear


def _inverse_softplus(value: float) -> float:
    return math.log(math.expm1(value))


def _widened(*weights: Tensor | None) -> list[Any]:
    """A system stays in float32 even if the module is cast lower."""
    return [None if weight is None else widened(weight) for weight in weights]


class Core(nn.Module):
    """The system alone, from [batch, time, width] to the same, with a state of [batch, size]."""

    def __init__(self, width: int, size: int, skip: bool, path: str) -> None:
        super().__init__()
        self.path = path
        self.write = nn.Parameter(torch.randn(size, width) / size**0.5)
        self.read = nn.Parameter(torch.randn(width, size) / size**0.5)
        self.skip = nn.Parameter(torch.ones(width)) if skip else None

    def system(self) -> systems.System:
        raise NotImplementedError

    def forward(
        self, u: Tensor, state: Tensor | None = None, layout: Layout | None = None
    ) -> tuple[Tensor, Tensor]:
        with scans.full_precision(u):
            system = self.system()
        return scans.state_space(
            u, system, state, layout or Layout.plain(u.shape[0], u.shape[1], u.device), self.path
        )


class GammaCore(Core):
    def __init__(
        self, width: int, size: int, method: str = "bilinear", learned: bool = True, path: str = "auto"
    ) -> None:
        super().__init__(width, size, learned, path)
        self.method = method
        self.raw_step = (
            nn.Parameter(torch.full([1], _inverse_softplus(systems.FIRST_STEP))) if learned else None
        )

    def system(self) -> systems.System:
        return systems.gamma_system(
            torch, self.method, *_widened(self.write, self.read, self.skip, self.raw_step)
        )


class DplrCore(Core):
    angles: Tensor

    def __init__(
        self,
        width: int,
        size: int,
        rank: int = 1,
        time_scales: tuple[float, float] = (1, 1000),
        path: str = "auto",
    ) -> None:
        super().__init__(width, size, True, path)
        self.write.data *= (size / width) ** 0.5
        pairs = (size + 1) // 2
        self.log_rates = nn.Parameter(
            -torch.linspace(math.log(time_scales[0]), math.log(time_scales[1]), pairs)
        )
        # A pair turns between about a radian in its lifetime and half a turn a token.
        slowest = self.log_rates.detach()
        self.register_buffer(
            "angles", torch.lerp(slowest, slowest.new_tensor(math.log(math.pi)), torch.rand(pairs)).exp()
        )
        self.detuning = nn.Parameter(torch.zeros(pairs))
        self.amplitudes = nn.Parameter(
            torch.full([rank, size], _inverse_softplus(0.1 / (rank * size) ** 0.5))
        )

    def system(self) -> systems.System:
        transition = (self.log_rates, self.angles, self.detuning, self.amplitudes)
        return systems.dplr_system(torch, *_widened(self.write, self.read, self.skip, *transition))


class StateSpaceState(NamedTuple):
    core: Tensor  # [batch, state_size]
    previous: Tensor | None  # [batch, 1, width]: the last input, for the local shift


def _gate(width: int) -> StackedLinear:
    gate = StackedLinear(width, width, bias=True)
    nn.init.zeros_(gate.weight)
    nn.init.constant_(gate.bias, 2.0)
    return gate


class _StateSpace(nn.Module):
    def __init__(self, width: int, config: StateSpaceSettings, core: Core) -> None:
        super().__init__()
        inner, parts = core.read.shape[0], config.parts(width)
        self.core, self.activation, self.stepping = core, parts.activation, parts.stepping
        self.into = StackedLinear(width, inner) if parts.projections else None
        self.input_gate = _gate(inner) if parts.input_gate else None
        self.output_gate = _gate(inner) if parts.output_gate else None
        self.mix = StackedLinear(inner, inner) if parts.mix else None
        if self.mix is not None:
            self.mix.start_as_identity()
        self.gain = nn.Parameter(torch.full([inner], parts.gain)) if parts.gain else None
        self.out = StackedLinear(inner, width) if parts.projections else None
        shifts = {"none": 0, "scalar": 1, "channel": width}[config.shift]
        self.shift = nn.Parameter(torch.full([shifts], 0.5)) if shifts else None

    @staticmethod
    def _logits(gate: StackedLinear | None, z: Tensor, mode: str) -> Tensor | None:
        if gate is None or mode == "lite":
            return None
        return gate(z) if mode == "exact" else gate.bias.to(z.dtype).expand_as(z)

    def forward(
        self, x: Tensor, state: StateSpaceState | None = None, layout: Layout | None = None
    ) -> tuple[Tensor, StateSpaceState]:
        layout = layout or Layout.plain(x.shape[0], x.shape[1], x.device)
        core, previous = state or (None, None)
        mode, z = "exact" if self.training else self.stepping, x if self.into is None else self.into(x)
        y, core = self.core(ops.gate(z, self._logits(self.input_gate, z, mode), False), core, layout)
        y = ops.gate(y, self._logits(self.output_gate, z, mode), self.activation)
        if self.mix is not None and mode != "lite":
            y = self.mix(y)
        if self.gain is not None:
            y = y * self.gain
        if self.out is not None:
            y = self.out(y)
        if self.shift is None:
            return y, StateSpaceState(core, None)
        taps = nn.functional.pad(self.shift.expand(1, x.shape[2]), (0, 0, 0, 1))
        return y + ops.short_conv(x, taps, layout, previous), StateSpaceState(
            core, last_rows(x, previous, layout, 1)
        )


class Gamma(_StateSpace):
    """A chain of leaky delays."""

    def __init__(self, width: int, **settings: Any) -> None:
        config = GammaSettings.parse(settings).resolved(width)
        learned = config.variant != "baseline"
        core = GammaCore(
            config.mixer_dim or width, config.state_size, str(config.discretisation), learned, config.path
        )
        super().__init__(width, config, core)


class Dplr(_StateSpace):
    """Damped oscillators, coupled through a low-rank term with a ternary mask."""

    def __init__(self, width: int, **settings: Any) -> None:
        config = DplrSettings.parse(settings)
        scales = (config.shortest_memory, config.longest_memory)
        super().__init__(
            width,
            config,
            DplrCore(config.mixer_dim or width, config.state_size, config.rank, scales, config.path),
        )
