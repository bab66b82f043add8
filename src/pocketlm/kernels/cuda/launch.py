"""Start a Triton kernel."""

from contextlib import nullcontext
from typing import Any

import torch
import triton


def block(size: int, least: int = 16) -> int:
    """Tiles have a power of two on each side, and 16 or more for a product."""
    return max(least, int(triton.next_power_of_2(size)))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor on the device to use. All tensors are contiguous."""
    with torch.cuda.device(arguments[0].device) if arguments[0].is_cuda else nullcontext():
        kernel[grid](*arguments, **constants)
