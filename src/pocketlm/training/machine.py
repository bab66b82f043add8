"""Where and how the arithmetic of a run happens."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..config.training import RunConfig, TrainingConfig
from ..errors import PocketError
from ..kernels import gpu, ops
from ..kernels.cpu.target import NATIVE_BFLOAT16
from ..nn.devices import thread_count
from ..threads import ThreadGovernor, checked_threads
from .ranks import Ranks


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype  # of matrix products; weights, sums and the optimiser stay in float32
    fused: bool
    compiled: bool
    governor: ThreadGovernor | None = None
    ranks: Ranks = field(default_factory=Ranks)
    gpu_kernels: set[str] = field(default_factory=set)  # those that have run

    @classmethod
    def for_run(
        cls,
        config: TrainingConfig,
        device: torch.device,
        threads: int | None = None,
        ranks: Ranks | None = None,
    ) -> "Machine":
        lowered = native_bfloat16(device) if config.precision == "auto" else config.precision == "bfloat16"
        fused = device.type != "mps" and config.kernels == "auto" and not config.compile
        # The number of threads affects rounding, so it may vary only in a run that cannot repeat anyway.
        adapts = device.type == "cpu" and config.time and not threads and (ranks or Ranks()).count == 1
        governor = ThreadGovernor(torch.get_num_threads()) if adapts else None
        dtype = torch.bfloat16 if lowered else torch.float32
        return cls(device, dtype, fused, config.compile, governor, ranks or Ranks())

    @property
    def name(self) -> str:
        numba = self.fused and self.device.type == "cpu"
        path = "numba" if numba else "torch.compile" if self.compiled else "torch"
        path += f"+triton({','.join(sorted(kernels))})" if (kernels := self.gpu_kernels - {"graphs"}) else ""
        path += "+graphs" * ("graphs" in self.gpu_kernels)
        return f"{self.device.type}/{path}/{str(self.dtype).removeprefix('torch.')}"

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        lowered, token = self.dtype != torch.float32, gpu.ran.set(self.gpu_kernels)
        # A CUDA graph cannot hold autocast's cache, and each weight is used once a pass anyway.
        options = {"enabled": lowered, "cache_enabled": self.device.type != "cuda"}
        try:
            with ops.fused_kernels(self.fused), torch.autocast(self.device.type, torch.bfloat16, **options):
                yield
        finally:
            gpu.ran.reset(token)


def native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and NATIVE_BFLOAT16 and torch.backends.mkldnn.is_available()


def keep_freed_memory() -> None:
    """Otherwise glibc hands every step's activations back to the system, and the next step faults them in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


@contextmanager
def training_environment(threads: int | None) -> Iterator[None]:
    """The caller's thread count, random generator and gradient mode come back afterwards."""
    keep_freed_memory()
    with thread_count(checked_threads(threads)), torch.random.fork_rng(devices=[]), torch.enable_grad():
        yield


def check_memory(run: RunConfig, machine: Machine) -> None:
    """Refuse at once a run that cannot fit, going by a lower bound on its needs."""
    if machine.device.type == "cuda":
        available = torch.cuda.get_device_properties(machine.device).total_memory
    elif hasattr(os, "sysconf"):
        available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    model = run.model
    per_token = model.layers * (8 * model.width + 2 * model.hidden_width)
    per_token //= machine.ranks.count * run.training.accumulate
    needed = (
        16 * model.rough_parameters
        + machine.dtype.itemsize * per_token * run.training.batch_size * model.context
    )
    if needed > available:
        raise PocketError(
            f"this run needs over {needed / 2**30:,.0f} GiB of memory, out of {available / 2**30:,.0f}: "
            "lower width, layers, context or batch_size, or raise accumulate"
        )
