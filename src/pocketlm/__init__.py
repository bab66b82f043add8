"""Train, compare and run small language models on the machine you have.

Each command is a function here. They are imported on first use, so that generating never loads PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import DivergedError, PocketError
from .interop.hook import install as _tell_transformers

if TYPE_CHECKING:
    from .commands.bench import bench as bench
    from .commands.compare import compare as compare
    from .commands.demo import demo as demo
    from .commands.doctor import doctor as doctor
    from .commands.export import export as export
    from .commands.inference import eval as eval
    from .commands.inference import generate as generate
    from .commands.inspect import inspect as inspect
    from .commands.report import report as report
    from .commands.search import ask as ask
    from .commands.search import eval_search as eval_search
    from .commands.search import index as index
    from .commands.search import search as search
    from .commands.sweep import sweep as sweep
    from .commands.sweep import trial as trial
    from .commands.task import task as task
    from .commands.train import train as train
    from .commands.train_stage import train_stage as train_stage
    from .config.base import MixerSettings as MixerSettings
    from .config.mixers import load_plugin as load_plugin
    from .config.mixers import register_mixer as register_mixer
    from .kernels.chamber_tree import ChamberTree as ChamberTree
    from .kernels.lattice import nearest_e8 as nearest_e8
    from .model import Model as Model
    from .model import load as load
    from .retrieval.pipeline import Index as Index

_HOMES = {
    "ChamberTree": "kernels.chamber_tree",
    "Index": "retrieval.pipeline",
    "MixerSettings": "config.base",
    "Model": "model",
    "ask": "commands.search",
    "bench": "commands.bench",
    "compare": "commands.compare",
    "demo": "commands.demo",
    "doctor": "commands.doctor",
    "eval": "commands.inference",
    "eval_search": "commands.search",
    "export": "commands.export",
    "generate": "commands.inference",
    "index": "commands.search",
    "inspect": "commands.inspect",
    "load": "model",
    "load_plugin": "config.mixers",
    "nearest_e8": "kernels.lattice",
    "register_mixer": "config.mixers",
    "report": "commands.report",
    "search": "commands.search",
    "sweep": "commands.sweep",
    "task": "commands.task",
    "train": "commands.train",
    "train_stage": "commands.train_stage",
    "trial": "commands.sweep",
}
__all__ = ["DivergedError", "PocketError"]
__all__ += [name for name in _HOMES if name != "eval"]  # a star import must not hide the built-in
_tell_transformers()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pocketlm' has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
