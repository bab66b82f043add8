"""A user's mixer is tried before it trains. One that sees a token ahead would win every comparison."""

import traceback

import torch
from torch import Tensor, nn

from ..config.mixers import added_mixers, imported
from ..config.model import ModelConfig
from ..errors import PocketError
from ..kernels.layout import Layout

_CONTRACT = "a class(width) whose forward(x, state, layout) returns (output shaped like x, state)"
_TOLERANCE = 0.01


def _differ(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() > _TOLERANCE * expected.std())


def _fault(mixer: nn.Module, config: ModelConfig, device: torch.device) -> str | None:
    def mixed(x: Tensor, state: object = None) -> tuple[Tensor, object]:
        return mixer(x, state, Layout.plain(len(x), x.shape[1], x.device))

    for weight in mixer.parameters():
        weight.add_(0.1 * torch.randn_like(weight))  # a gain that starts at zero would hide the fault
    x = torch.randn(2, config.context, config.width, device=device)
    half = (x.shape[1] + 1) // 2
    x[1, :half] = x[0, :half]
    whole = mixed(x)
    if not isinstance(whole, tuple | list) or len(whole) != 2 or getattr(whole[0], "shape", None) != x.shape:
        return f"returns something else: write {_CONTRACT}"
    if config.pooling != "none" or half == x.shape[1]:
        return None
    if _differ(*whole[0][:, :half]):
        return "is not causal, as its outputs depend on later tokens: mend it"
    if whole[1] is not None and _differ(mixed(x[:, half:], mixed(x[:, :half])[1])[0], whole[0][:, half:]):
        return "gives other outputs when it goes on from its state: mend that, or return None as the state"
    return None


@torch.no_grad()
def check_added_mixers(config: ModelConfig, device: torch.device) -> None:
    for name in sorted(added_mixers().keys() & config.mixer):
        try:
            with torch.random.fork_rng(devices=[]):
                mixer = imported(added_mixers()[name].module)(config.width, **dict(config.settings_of(name)))
                fault = _fault(mixer.to(device).eval(), config, device)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [f" at {at.filename}, line {at.lineno}" for at in frames if at.name == "forward"][:1]
            reason = " ".join(f"{type(error).__name__}{''.join(own)}: {error}".split())
            raise PocketError(f"mixer {name} failed ({reason}): it must be {_CONTRACT}") from error
        if fault:
            raise PocketError(f"mixer {name} {fault}")
