"""Small tables on a device, copied there once: a copy from the host would stall every step."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor


@functools.lru_cache(1024)
def _copied(raw: bytes, kind: np.dtype, shape: tuple[int, ...], dtype: Any, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(np.frombuffer(raw, kind).reshape(shape), dtype=dtype, device=device)


def constant(values: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """In the type of `like`, unless another is given. Do not change it in place."""
    if like.is_cpu or torch.compiler.is_compiling():
        return torch.as_tensor(values, dtype=dtype or like.dtype, device=like.device)
    array = np.asarray(values)
    return _copied(array.tobytes(), array.dtype, array.shape, dtype or like.dtype, like.device)


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """A batch on its way to the device. The host does not wait for it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(
        device, non_blocking=device.type == "cuda"
    )
