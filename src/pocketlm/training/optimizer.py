"""Muon for the blocks' matrices and AdamW for the rest, or AdamW or RMSProp for everything."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ..config.training import TrainingConfig
from ..nn import Backbone

# Odd quintics, each the closest to 1 on what the last one left of [0.02, 1], with 2% to spare for rounding.
# Three such steps train as well as the usual five with fixed coefficients.
_NEWTON_SCHULZ = [(7.5738, -20.8914, 14.7576), (3.1843, -2.3021, 0.4596), (2.2175, -1.5522, 0.3838)]


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of a stack of matrices towards one."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    for a, b, c in _NEWTON_SCHULZ:
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


class _MuonGroup:
    """Matrices of one shape, orthogonalised in one batch."""

    def __init__(self, parameters: list[Tensor], config: TrainingConfig, dtype: torch.dtype) -> None:
        self.parameters, self._config, self._dtype = parameters, config, dtype
        self.state = {"momentum": parameters[0].new_zeros(len(parameters), *parameters[0].shape)}
        rows, columns = parameters[0].shape
        self._gain = max(1.0, rows / columns) ** 0.5

    def step(self, rate: float) -> None:
        gradients, momentum = torch.stack([_gradient(p) for p in self.parameters]), self.state["momentum"]
        momentum.lerp_(gradients, 1 - self._config.momentum)
        updates = orthogonalise(gradients.lerp_(momentum, self._config.momentum).to(self._dtype))
        if self._config.weight_decay:
            torch._foreach_mul_(self.parameters, 1 - rate * self._config.weight_decay)
        torch._foreach_add_(self.parameters, gradients.copy_(updates).unbind(), alpha=-rate * self._gain)


class _AdamGroup:
    """On PyTorch's functional AdamW: its optimiser classes import the compiler, which costs seconds."""

    def __init__(
        self, parameters: list[Tensor], rate_scale: float, decay: float, betas: tuple[float, float]
    ) -> None:
        self.parameters, self._rate_scale, self._decay = parameters, rate_scale, decay
        self._betas = {"beta1": betas[0], "beta2": betas[1]}
        self._means, self._squares = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
        self._steps = [p.new_zeros(()) for p in parameters]
        kept = {"mean": self._means, "square": self._squares, "steps": self._steps}
        self.state = {f"{kind}.{index}": value for kind in kept for index, value in enumerate(kept[kind])}

    def step(self, rate: float) -> None:
        tensors = (self.parameters, [_gradient(p) for p in self.parameters], self._means, self._squares)
        rate *= self._rate_scale
        options = self._betas | {"eps": 1e-10, "lr": rate, "weight_decay": self._decay}
        adamw(*tensors, [], self._steps, fused=True, amsgrad=False, maximize=False, **options)  # type: ignore[arg-type]


class Optimizer:
    def __init__(self, model: Backbone, config: TrainingConfig, dtype: torch.dtype) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._config = config
        in_blocks = {module.weight for module in model.blocks.modules() if isinstance(module, nn.Linear)}
        at_ends = {module.weight for module in (model.embedding, model.head) if module is not None}
        injecting = set(model.injection.parameters() if model.injection else ())
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        by_decay: dict[float, list[Tensor]] = defaultdict(list)
        for parameter in self._parameters:
            if parameter in injecting:
                continue
            if parameter not in in_blocks:
                by_decay[config.embedding_decay if parameter in at_ends else 0.0].append(parameter)
            elif config.optimizer == "muon":
                by_shape[parameter.shape].append(parameter)
            else:
                by_decay[config.weight_decay].append(parameter)
        scale = config.adam_rate_scale if config.optimizer == "muon" else 1.0
        betas = (
            0.0 if config.optimizer == "rmsprop" else 0.9,
            config.beta2,
        )  # RMSProp is Adam without momentum
        self._groups: list[_MuonGroup | _AdamGroup] = [
            *(_MuonGroup(parameters, config, dtype) for parameters in by_shape.values()),
            *(_AdamGroup(parameters, scale, decay, betas) for decay, parameters in by_decay.items()),
        ]
        if injecting:
            own_scale = config.injection_rate / config.learning_rate
            self._groups.append(_AdamGroup(list(injecting), own_scale, 0.0, (0.0, config.beta2)))

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the gradients, and free them."""
        if self._config.clip:
            nn.utils.clip_grad_norm_(self._parameters, self._config.clip, foreach=True)
        for group in self._groups:
            group.step(rate)
        for parameter in self._parameters:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        """The live tensors: copy into them to restore."""
        groups = enumerate(self._groups)
        return {f"{index}.{name}": value for index, group in groups for name, value in group.state.items()}
