"""Measurements of H4 layers and ternary matrices, each beside what chance alone would give."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ..config.h4 import H4Settings
from ..config.mixers import mixer_entry
from ..formats.stored import StoredModel, with_context, with_mixer_settings
from ..kernels.chamber_tree import MAX_BIAS, ChamberTree
from ..kernels.cpu.sphere import BIAS, KEY
from ..kernels.geometry import CHAMBERS, cell_600, chamber, unit
from ..runtime.engine import CompiledEngine
from ..runtime.h4 import DENSE_LENGTH, temperatures

ZEROS = "zero weights"
_GAUSSIAN_ZEROS = math.erf(0.5 / math.sqrt(math.pi))  # under half the mean magnitude
_QUERIES = 64  # the last ones of the window
Readings = Iterator[tuple[str, float, float]]


def _entropy(points: np.ndarray, roots: np.ndarray) -> float:
    shares = np.bincount(chamber(points, roots).ravel(), minlength=CHAMBERS) / (points.size // 4)
    return float(-(shares * np.log(shares.clip(min=1e-30))).sum())


def _preserved(nudges: np.ndarray, points: np.ndarray, roots: np.ndarray) -> float:
    """How often a point would stay in its chamber if the nudge were made ternary."""
    rounded = np.rint(nudges / (np.abs(nudges).mean((1, 2), keepdims=True) + 1e-8)).clip(-1, 1)
    return float((chamber(points @ nudges, roots) == chamber(points @ rounded, roots)).mean())


def _shape_of(changes: np.ndarray) -> tuple[float, float]:
    """Alignment of the leading direction with the 600-cell, and the ratio of the top two singular values."""
    _, sizes, directions = np.linalg.svd(changes)
    alignment = np.abs(directions[:, 0] @ cell_600().T).max(1).mean()
    return float(alignment), float((sizes[:, 0] / sizes[:, 1].clip(min=1e-12)).mean())


def recall(positions: np.ndarray, scores: np.ndarray) -> float:
    """The share of the found keys that belong among the best, given every key's score. Ties count."""
    kept = min(positions.shape[1], scores.shape[1])
    floor = np.partition(scores, -kept, 1)[:, [-kept]]
    found = np.take_along_axis(scores, positions[:, :kept], 1) >= floor - 1e-6 * np.abs(scores).max()
    return float((found & (positions[:, :kept] >= 0)).mean())


def _searched(points: np.ndarray, temperature: float, k: int) -> tuple[float, float]:
    """The share of a head's keys that its last queries score, and their recall."""
    queries, keys, biases = points[:KEY].T[-_QUERIES:], points[KEY:BIAS].T, points[BIAS].clip(min=-MAX_BIAS)
    tree = ChamberTree()
    tree.insert(keys, biases=biases)
    found = tree.search(queries, k, temperature=temperature)
    return float(found.scored.mean() / len(keys)), recall(
        found.positions, temperature * queries @ keys.T + biases
    )


def _h4_readings(stored: StoredModel, layers: dict[str, np.ndarray], top_k: int) -> Readings:
    random = np.random.default_rng(0)
    uniform, gaussian = unit(random.normal(size=(10_000, 4))), random.normal(size=(2000, 4, 4))
    shape_by_chance, roots = _shape_of(gaussian), stored.tensors[f"{next(iter(layers))}.roots"]
    first_nudges = stored.tensors[f"{next(iter(layers))}.nudge"]
    yield (
        "chamber preservation",
        _preserved(first_nudges, uniform, roots),
        _preserved(gaussian[:400], uniform[:250], roots),
    )
    for name, points in layers.items():
        roots = stored.tensors[f"{name}.roots"]
        heats = temperatures(stored.tensors[f"{name}.log_temperature"])
        yield "chamber entropy", _entropy(points[:, KEY:BIAS].mT, roots), _entropy(uniform, roots)
        shape = _shape_of(stored.tensors[f"{name}.nudge"] - np.eye(4))
        yield from zip(("600-cell alignment", "nudge rank"), shape, shape_by_chance, strict=True)
        scattered = np.concatenate(
            [*(unit(random.normal(size=(points.shape[2], 4))).T for _ in "qk"), 0 * points[0, BIAS:]]
        )
        scored_by_chance, _ = _searched(scattered, 1, top_k)
        for head, temperature in zip(points, heats.tolist(), strict=True):
            scored, recalled = _searched(head, max(temperature, 1e-6), top_k)
            yield "share of keys scored", scored, scored_by_chance
            yield "top-k recall", recalled, scored  # scoring as many keys at random would find that share


def diagnose(stored: StoredModel, window_of: Callable[[int], np.ndarray]) -> dict[str, dict[str, float]]:
    """`window_of` gives up to so many tokens of text. Values are means over heads and layers."""
    config = stored.config
    readings: list[tuple[str, float, float]] = []
    has_h4 = "h4" in config.layer_mixers
    if (
        not (config.ternary or has_h4)
        or config.history
        or any(mixer_entry(name).step is None for name in config.mixer)
    ):
        return {}
    if has_h4:
        length = DENSE_LENGTH if config.stretches else min(config.context, DENSE_LENGTH)
        stored = with_mixer_settings(with_context(stored, length), "h4", search="dense")
    engine = CompiledEngine(stored, 1)
    if has_h4:
        window, settings = window_of(length + 1), config.settings_of("h4")
        assert isinstance(settings, H4Settings)
        engine.score([window])
        layers = {name: points[:, :, : len(window) - 1] for name, points in engine.builder.points.items()}
        readings += _h4_readings(stored, layers, settings.top_k)
    shares = engine.builder.zero_shares
    readings += [(ZEROS, share, _GAUSSIAN_ZEROS) for share in shares.values()]
    readings += [(f"{ZEROS} in {matrix}", share, _GAUSSIAN_ZEROS) for matrix, share in shares.items()]
    grouped: dict[str, list[list[float]]] = {}
    for name, *pair in readings:
        grouped.setdefault(name, []).append(pair)
    return {
        name: dict(zip(("value", "chance"), np.mean(pairs, 0).tolist(), strict=True))
        for name, pairs in grouped.items()
    }
