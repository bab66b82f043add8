"""Apply the head only where there is a target."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..kernels import ops
from ..kernels.merging import Rows
from .backbone import Backbone


def last_targets(
    rows: Rows, windows: Sequence[np.ndarray], counts: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The slots that predict each window's last tokens, and those tokens."""
    ends = [
        (slots[: len(w) - 1][-n:], w[-n:]) for slots, w, n in zip(rows.slots, windows, counts, strict=True)
    ]
    return np.concatenate([slots for slots, _ in ends]), np.concatenate([tokens for _, tokens in ends])


def picked_losses(
    model: Backbone, hidden: Tensor, slots: np.ndarray, targets: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Losses and logits. Their number is rounded up meanwhile, as each new shape costs some set-up."""
    count = len(slots)
    padded = np.zeros((2, count + -count % max(16, 1 << max(0, count.bit_length() - 5))), np.int64)
    padded[:, :count] = slots, targets
    picked, wanted = torch.from_numpy(padded).to(hidden.device)
    logits = model.project(hidden.flatten(0, 1).index_select(0, picked))
    return ops.cross_entropy(logits, wanted)[:count], logits[:count]
