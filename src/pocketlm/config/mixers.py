"""The mixers' settings, and the registry that names them."""

import pkgutil
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from ..errors import PocketError
from .base import MixerSettings, Scale, Size, suggestion
from .h4 import H4Settings
from .memory import DeltaSettings, LinearSettings, SelectiveSettings
from .state_space import DplrSettings, GammaSettings

ENTRY_POINT_GROUP = "pocketlm.mixers"


class AttentionSettings(MixerSettings):
    mixer_dim: Size | None = None  # heads * head size; the model's width by default
    heads: Size | None = None
    kv_heads: Size | None = None
    qk_norm: bool = True
    qk_norm_eps: Scale = 1e-5
    rotary: bool = True
    rotary_base: Annotated[float, Field(ge=1, le=1e30)] = 10_000.0
    bias: bool = False

    def resolved(self, width: int) -> Self:
        inner, shared = self.mixer_dim or width, self.kv_heads or 1
        target = 32 if inner <= 256 else 64
        fitting = [count for count in range(shared, inner + 1, shared) if inner % (2 * count) == 0] or [
            shared
        ]
        heads = self.heads or min(fitting, key=lambda count: abs(inner // count - target))
        kv_heads = self.kv_heads or heads
        if inner % (2 * heads):
            raise PocketError(
                f"attention needs an even head size: make {inner} a multiple of 2 * heads ({heads})"
            )
        if heads % kv_heads:
            raise PocketError(f"heads ({heads}) must be a multiple of kv_heads ({kv_heads})")
        return self.model_copy(update={"mixer_dim": inner, "heads": heads, "kv_heads": kv_heads})

    @property
    def shape(self) -> tuple[int, int, int]:
        """Query heads, key heads and head size, once resolved."""
        assert self.mixer_dim and self.heads and self.kv_heads
        return self.heads, self.kv_heads, self.mixer_dim // self.heads


class ConvSettings(MixerSettings):
    mixer_dim: Size | None = None  # channels; the model's width by default
    taps: Annotated[int, Field(ge=2, le=64)] = 3
    bias: bool = False

    def resolved(self, width: int) -> Self:
        return self.model_copy(update={"mixer_dim": self.mixer_dim or width})


@dataclass(frozen=True)
class MixerEntry:
    """`module` and `step` are objects or "module:name" strings, so that registering imports nothing."""

    module: Any
    settings: type[MixerSettings] = MixerSettings
    step: Any = None  # builds the mixer's part of a runtime program; without it, PyTorch runs the model
    unbounded: bool = False  # its state has a fixed size, so a sequence may go on past the trained context
    branches: bool = False  # it follows a layout that branches


def imported(reference: Any) -> Any:
    return pkgutil.resolve_name(reference) if isinstance(reference, str) else reference


def _built_in(module: str, settings: type[MixerSettings], step: str, unbounded: bool = True) -> MixerEntry:
    return MixerEntry(f"pocketlm.nn:{module}", settings, f"pocketlm.runtime.{step}", unbounded, branches=True)


_BUILT_IN = {
    "attention": _built_in("Attention", AttentionSettings, "mixers:attention", unbounded=False),
    "conv": _built_in("ShortConv", ConvSettings, "mixers:conv"),
    "gamma": _built_in("Gamma", GammaSettings, "recurrent:gamma"),
    "dplr": _built_in("Dplr", DplrSettings, "recurrent:dplr"),
    "selective": _built_in("Selective", SelectiveSettings, "recurrent:gated_memory"),
    "delta": _built_in("Delta", DeltaSettings, "recurrent:gated_memory"),
    "linear": _built_in("LinearAttention", LinearSettings, "recurrent:linear"),
    "h4": _built_in("H4", H4Settings, "h4:attention", unbounded=False),
}
_registry = dict(_BUILT_IN)
loaded_plugins: list[Path] = []


def register_mixer(
    name: str, module: Any, settings: type[MixerSettings] = MixerSettings, *, branches: bool = False
) -> None:
    """Make `module(width, **settings)` available as a mixer. Unless it `branches`, it never gets a trie."""
    if name in _BUILT_IN or not name.replace("-", "_").isidentifier():
        raise PocketError(f"{name!r} cannot name a mixer: choose a single word that no built-in mixer has")
    if hasattr(module, "forward") and not isinstance(module, type):
        raise PocketError(f"mixer {name} is an instance: register its class, {type(module).__name__}")
    _registry[name] = MixerEntry(module, settings, branches=branches)


def load_plugin(path: str | Path) -> None:
    """Run a Python file that calls `register_mixer`."""
    try:
        runpy.run_path(str(path))
    except Exception as error:
        raise PocketError(f"plugin {path} failed: {type(error).__name__}: {error}") from error
    loaded_plugins.append(Path(path).resolve())


def added_mixers() -> dict[str, MixerEntry]:
    return {name: entry for name, entry in _registry.items() if name not in _BUILT_IN}


def _installed() -> Any:
    from importlib.metadata import entry_points  # slow, and built-in mixers don't need it

    return entry_points(group=ENTRY_POINT_GROUP)


def mixer_names() -> list[str]:
    return sorted({*_registry, *_installed().names})


def mixer_entry(name: str) -> MixerEntry:
    if name not in _registry:
        for point in _installed().select(name=name):
            point.load()  # importing the module registers its mixers
    if name not in _registry:
        known = mixer_names()
        raise PocketError(
            f"unknown mixer {name!r}{suggestion(name, known)}; choose from {', '.join(known)}, "
            "or pass a file that calls pocketlm.register_mixer for it with --plugin"
        )
    return _registry[name]
