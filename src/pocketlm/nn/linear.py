"""Linear layers: stacked matrices, and their ternary form."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ..kernels import ops


class StackedLinear(nn.Linear):
    """Several matrices with one input, applied in one product. `parts` gives each one's rows."""

    starts_as_identity = False

    def __init__(
        self, in_features: int, parts: int | tuple[int, ...], bias: bool = False, **placement: Any
    ) -> None:
        self.parts = (parts,) if isinstance(parts, int) else parts
        super().__init__(in_features, sum(self.parts), bias, **placement)

    def start_as_identity(self) -> None:
        nn.init.eye_(self.weight)
        self.starts_as_identity = True


class BitLinear(StackedLinear):
    """Ternary weights with a scale for each matrix, and int8 activations with a scale for each token."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(
            ops.round_activations(x), ops.round_weights(self.weight, self.parts), self.bias
        )


def make_ternary(module: nn.Module) -> None:
    """Replace every linear layer inside a module by a BitLinear with the same parameters."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            ternary = BitLinear(child.in_features, getattr(child, "parts", child.out_features), device="meta")
            ternary.weight, ternary.bias = child.weight, child.bias
            if getattr(child, "starts_as_identity", False):
                nn.init.orthogonal_(ternary.weight)  # rounding would divide an identity by its width
            setattr(module, name, ternary)
        else:
            make_ternary(child)
