"""Imports point down the layers of docs/development.md."""

import ast
from pathlib import Path

import pocketlm

ROOT = Path(pocketlm.__file__).parent
LAYERS = [
    "cli",
    "commands",
    "interop",
    "lab",
    "retrieval",
    "model",
    "tasks",
    "training",
    "evaluation",
    "nn",
    "runtime",
    "formats",
    "kernels",
    "data",
    "config",
]
LAYERS += ["extras", "progress", "threads", "text", "errors"]


def test_imports_point_down():
    for path in {*ROOT.rglob("*.py")} - {*ROOT.glob("__*.py")}:
        parts, nodes = path.relative_to(ROOT).with_suffix("").parts, ast.walk(ast.parse(path.read_bytes()))
        leaving = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.level == len(parts)]
        assert {node.module.split(".")[0] for node in leaving} <= set(LAYERS[LAYERS.index(parts[0]) :]), path
