"""One case of `bench`: a mixer alone, or a whole model, at one batch size and length."""

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config.mixers import mixer_entry
from ..config.training import RunConfig
from ..kernels import ops, scans
from ..kernels.layout import Layout
from ..nn import Backbone
from ..nn.mixers.state_space import Core
from ..nn.weights import stored_of
from ..runtime.engine import CompiledEngine
from ..runtime.sampling import Sampling
from ..runtime.single_mixer import MixerStepper
from ..training.machine import Machine
from .memory import peak_bytes, state_bytes

_SLOW_STEPS = 64  # tokens to step where PyTorch does it


class Case:
    """Weights are random, with every branch live. Stepping is of one sequence, on one thread."""

    def __init__(self, run: RunConfig, machine: Machine, whole_model: bool) -> None:
        config, batch, self._machine, self._whole = run.model, run.training.batch_size, machine, whole_model
        torch.manual_seed(run.training.seed)
        model = Backbone(config)
        for weight in model.parameters():
            if not weight.any():
                weight.data.normal_(0, weight.shape[-1] ** -0.5)
        self._stored = stored_of(model)
        self._mixer: Any = model.to(machine.device).blocks[0].mixer
        self._features = torch.randn(
            batch, config.context, config.width, device=machine.device, requires_grad=True
        )
        self._tokens = torch.randint(config.vocab_size, (batch, config.context), device=machine.device)
        self._module: Any = model if whole_model else self._mixer
        self._inputs = self._tokens if whole_model else self._features
        self._compiled = machine.device.type == "cpu" and all(mixer_entry(name).step for name in config.mixer)
        self._stepper = MixerStepper(self._stored) if self._compiled else None
        self._engine = CompiledEngine(self._stored, 1) if self._compiled and whole_model else None

    def forward(self) -> int:
        with torch.no_grad(), self._machine.forward_pass():
            self._module(self._inputs)[0].flatten()[0].item()  # reading a value waits for the device
        return self._tokens.numel()

    def forward_backward(self) -> int:
        with self._machine.forward_pass():
            outputs = self._module(self._inputs)[0]
            outputs = ops.cross_entropy(outputs, self._tokens) if self._whole else outputs
        leaves = [weight for weight in (self._inputs, *self._module.parameters()) if weight.requires_grad]
        torch.autograd.grad(outputs, leaves, outputs.detach(), allow_unused=True)[0].flatten()[0].item()
        return self._tokens.numel()

    @torch.no_grad()
    def _stepped_in_torch(self, module: Any, inputs: Tensor) -> Tensor:
        state, outputs = None, []
        module.eval()
        for token in inputs[:1, :_SLOW_STEPS].split(1, 1):
            output, state = module(token, state)
            outputs.append(output)
        module.train()
        return torch.cat(outputs, 1)[0].cpu()

    def _mixer_steps(self) -> np.ndarray:
        if self._stepper:
            return self._stepper.step_through(self._features[0].detach().numpy())
        return self._stepped_in_torch(self._mixer, self._features).numpy()

    def step(self) -> int:
        if self._engine:
            draws = np.full(self._stored.config.context, 0.5)
            return len(self._engine.extend([0], draws, Sampling(ignore_eos=True)))
        return len(self._stepped_in_torch(self._module, self._inputs) if self._whole else self._mixer_steps())

    @torch.no_grad()
    def match_mse(self) -> float:
        """Between the first mixer stepped and its exact whole-sequence output, in float32."""
        stepped = self._mixer_steps()
        whole = self._mixer(self._features[:1, : len(stepped)])[0][0].cpu().numpy()
        return float(np.square(stepped - whole, dtype=float).mean())

    def facts(self) -> dict[str, Any]:
        with torch.no_grad():
            state = self._module(self._inputs[:1])[1]
        layout = Layout.plain(1, 1, self._machine.device)
        cores = (module for module in self._module.modules() if isinstance(module, Core))
        paths = sorted({scans.chosen_path(core.path, self._features, layout) for core in cores})
        return {
            "match_mse": self.match_mse(),
            "peak_bytes": peak_bytes(self.forward_backward),
            "state_bytes": state_bytes(state),
            "parameters": sum(weight.numel() for weight in self._module.parameters()),
            "backend": "/".join([self._machine.name, *paths]),
            "step_backend": "numba" if self._compiled else "torch",
        }

    def profile(self, count: int = 12) -> list[dict[str, Any]]:
        """The operations that take the most of a forward and backward pass."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # otherwise it logs its start and stop
        with torch.profiler.profile() as profiler:
            for _ in range(3):
                self.forward_backward()
        clock = "self_device_time_total" if self._machine.device.type == "cuda" else "self_cpu_time_total"
        spent = sorted(
            ((getattr(event, clock), event.key) for event in profiler.key_averages()), reverse=True
        )
        whole = sum(micros for micros, _ in spent)
        return [
            {"operation": name, "milliseconds": micros / 3000, "share": micros / whole}
            for micros, name in spent[:count]
        ]


def rate(work: Callable[[], int], seconds: float = 0.1) -> float:
    """Tokens a second over at least `seconds`, where `work` returns how many it did."""
    started, tokens = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        tokens += work()
    return tokens / elapsed
