"""Resize a model until it has as many parameters as another."""

import bisect
from collections.abc import Callable
from typing import Any

from ..config.model import ModelConfig
from ..nn import Backbone

_STEP = 8  # sizes stay multiples of this, or the resized arm would also be slowed


def parameter_count(config: ModelConfig) -> int:
    return Backbone(config).parameter_count()


def matched(
    settings: dict[str, Any], target: int, width_step: int | None, config_of: Callable[[Any], ModelConfig]
) -> dict[str, Any]:
    """Change the feed-forward's width. If that would halve or double it, change the model's first."""

    def count(changes: dict[str, int]) -> int:
        return parameter_count(config_of(settings | changes))

    def hidden_width(changes: dict[str, int]) -> tuple[float, float]:
        """The one that meets the target, and that as a share of the present one."""
        present, before = config_of(settings | changes).hidden_width, count(changes)
        slope = count(changes | {"feed_forward_width": present + 1}) - before
        wanted = present + (target - before) / slope if slope else 0
        return wanted, wanted / present

    changes: dict[str, int] = {}
    if count({}) == target:
        return settings
    if width_step and not 0.5 < hidden_width({})[1] < 2:
        limit = config_of(settings).width
        while count({"width": limit}) < target:
            limit *= 2
        widths = range(width_step, limit + width_step, width_step)
        above = bisect.bisect(widths, target, key=lambda width: count({"width": width}))
        near = widths[max(above - 1, 0) : above + 1]
        changes["width"] = min(near, key=lambda width: abs(count({"width": width}) - target))
    if config_of(settings).feed_forward != "none":
        changes["feed_forward_width"] = _STEP * max(1, round(hidden_width(changes)[0] / _STEP))
    return settings | changes
