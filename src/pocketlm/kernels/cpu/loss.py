"""Cross-entropy of each row of logits. A negative target has no loss."""

import math

from .kernel import Kernel, Team, share
from .rows import exponentiate, peak_score
from .target import LANES
from .vector import Pointer, count_from, exp, load, magnitude, store, where_less


@Kernel
def cross_entropy(
    team: Team,
    logits: Pointer,
    targets: Pointer,
    losses: Pointer,
    log_masses: Pointer,
    hits: Pointer,
    rows: int,
    classes: int,
) -> None:
    """`hits`, unless None, records whether the target is the first of the likeliest classes."""
    for row in share(team, rows):
        line = logits + row * classes
        peak = peak_score(line, classes)
        log_mass = peak + math.log(exponentiate(line, None, classes, peak, 1.0))
        chosen = peak_score(line + max(targets[row], 0), 1)
        losses[row] = log_mass - chosen if targets[row] >= 0 else 0.0
        if log_masses is not None:
            log_masses[row] = log_mass
        if hits is not None:
            hits[row] = chosen >= peak > peak_score(line, targets[row])


@Kernel
def cross_entropy_backward(
    team: Team,
    logits: Pointer,
    targets: Pointer,
    log_masses: Pointer,
    d_losses: Pointer,
    d_logits: Pointer,
    rows: int,
    classes: int,
) -> None:
    for row in share(team, rows):
        start, target, log_mass = row * classes, targets[row], log_masses[row]
        scale = d_losses[row] if target >= 0 else 0.0
        for at in range(0, classes, LANES):
            wanted = where_less(magnitude(count_from(at - target)), 0.5, 1, 0)
            probability = exp(load(logits + (start + at), classes - at) - log_mass)
            store(d_logits + (start + at), (probability - wanted) * scale, classes - at)
