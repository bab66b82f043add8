"""Choose where PyTorch runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import PocketError


def why_unavailable(kind: str) -> str | None:
    if kind == "cuda" and not torch.cuda.is_available():
        return (
            "no NVIDIA GPU or driver was found"
            if torch.backends.cuda.is_built()
            else "this PyTorch is built without CUDA"
        )
    if kind == "mps" and not torch.backends.mps.is_available():
        return "it needs a Mac with Apple silicon"
    return None


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device(next(kind for kind in ("cuda", "mps", "cpu") if not why_unavailable(kind)))
    kind, colon, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not (kind == "cuda" and index.isdecimal())):
        raise PocketError(f"unknown device {name!r}: choose auto, cpu, cuda, cuda:N or mps")
    reason = why_unavailable(kind)
    if not reason and colon and int(index) >= torch.cuda.device_count():
        reason = f"there are {torch.cuda.device_count()} GPUs"
    if reason:
        raise PocketError(f"device {name} is not available ({reason}): use --device cpu")
    return torch.device(name)


@contextmanager
def thread_count(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
