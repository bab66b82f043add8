"""Read a GPU's losses one step late, so that the host never waits for the step it has just queued."""

from typing import Any

import torch
from torch import Tensor


class Readback:
    def __init__(self) -> None:
        self._pending: tuple[Tensor, Any] | None = None

    def exchange(self, loss: Tensor) -> float:
        """The loss itself, or on CUDA the one before it, if there is one."""
        if not loss.is_cuda:
            return loss.item()
        copy, event = torch.empty((), pin_memory=True).copy_(loss, non_blocking=True), torch.cuda.Event()
        event.record(torch.cuda.current_stream(loss.device))
        earlier, self._pending = self._pending or (copy, event), (copy, event)
        earlier[1].synchronize()
        return earlier[0].item()

    def settle(self) -> None:
        """Wait for the last step."""
        if self._pending:
            self._pending[1].synchronize()
        self._pending = None
