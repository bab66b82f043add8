"""A step's forward and backward passes as CUDA graphs, which spares a small model most of its launches."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import gpu

log = logging.getLogger(__name__)


class _Loss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self._loss(self.model, *batch)


def _outcome(module: Any, batch: tuple[Tensor, ...]) -> Tensor:
    with torch.random.fork_rng(devices=[batch[0].device]):
        loss = module(*batch)
        learned = [weight for weight in module.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(loss, learned, materialize_grads=True)
    return torch.cat([loss.detach()[None], *(gradient.flatten() for gradient in gradients)])


class Graphed:
    """Stands in for `loss(model, *batch)`. A graph is kept only if it matches that on another batch."""

    def __init__(self, loss: Callable[..., Tensor]) -> None:
        self._loss, self._modules = loss, dict[Any, Any]()

    def _captured(self, model: nn.Module, batch: tuple[Tensor, ...]) -> tuple[Any, bool]:
        others = tuple(part.roll(1, 1) for part in batch)
        graphed = torch.cuda.make_graphed_callables(_Loss(model, self._loss), others, allow_unused_input=True)
        expected = _outcome(eager := _Loss(model, self._loss), batch)
        if (_outcome(graphed, batch) - expected).norm() <= 0.01 * expected.norm():
            return graphed, True
        log.warning("The CUDA graph gives other results than the model, so it is not used.")
        return eager, False

    def __call__(self, model: nn.Module, *batch: Tensor) -> Tensor:
        if (key := (batch[0].shape, len(batch))) not in self._modules:
            self._modules[key] = self._captured(model, batch)
        module, replayed = self._modules[key]
        if replayed and (names := gpu.ran.get()) is not None:
            names.add("graphs")
        return module(*batch)
