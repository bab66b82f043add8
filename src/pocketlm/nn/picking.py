"""Apply the head only where there is a target."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..kernels.constants import sent
from ..kernels.merging import Rows


def last_targets(
    rows: Rows, windows: Sequence[np.ndarray], counts: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The slots that predict each window's last tokens, and those tokens."""
    ends = [
        (slots[: len(w) - 1][-n:], w[-n:]) for slots, w, n in zip(rows.slots, windows, counts, strict=True)
    ]
    return np.concatenate([slots for slots, _ in ends]), np.concatenate([tokens for _, tokens in ends])


def picked(hidden: Tensor, slots: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
    """Rows and their targets. Each new shape costs some set-up, so idle rows round their number up."""
    count = len(slots)
    padded = np.zeros((2, count + -count % max(16, 1 << max(0, count.bit_length() - 5))), np.int64)
    padded[1], padded[:, :count] = -1, (slots, targets)
    rows, wanted = sent(padded, hidden.device)
    return hidden.flatten(0, 1).index_select(0, rows), wanted
