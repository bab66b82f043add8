"""Activations, gates and other operations on each element."""

import math

from .kernel import Kernel, Team, inline, share
from .rows import add_into, sigmoid
from .target import LANES
from .vector import Pointer, Vector, exp, load, magnitude, splat, store, where_less


@Kernel
def swiglu(team: Team, gate_up: Pointer, out: Pointer, rows: int, width: int) -> None:
    for row in share(team, rows):
        gates, target = gate_up + row * 2 * width, out + row * width
        for at in range(0, width, LANES):
            gate, up = load(gates + at, width - at), load(gates + (width + at), width - at)
            store(target + at, gate * sigmoid(gate) * up, width - at)


@Kernel
def swiglu_backward(
    team: Team, gate_up: Pointer, d_out: Pointer, d_gate_up: Pointer, rows: int, width: int
) -> None:
    for row in share(team, rows):
        gates, d_gates = gate_up + row * 2 * width, d_gate_up + row * 2 * width
        for at in range(0, width, LANES):
            left = width - at
            gate, up = load(gates + at, left), load(gates + (width + at), left)
            opening = sigmoid(gate)
            d_opened = load(d_out + (row * width + at), left) * opening
            store(d_gates + at, d_opened * up * (1 + gate * (1 - opening)), left)
            store(d_gates + (width + at), d_opened * gate, left)


@inline
def _normal(x: Vector) -> tuple[Vector, Vector]:
    """The normal distribution function, within 1e-7 (Abramowitz and Stegun 7.1.26), and its density."""
    t, bell = 1 / (1 + magnitude(x) * (0.3275911 * math.sqrt(0.5))), exp(x * x * -0.5)
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = series * bell * 0.5
    return where_less(x, 0, tail, 1 - tail), bell * (1 / math.sqrt(2 * math.pi))


@Kernel
def gate(
    team: Team, x: Pointer, logits: Pointer, out: Pointer, rows: int, width: int, gelu: bool | None
) -> None:
    """GELU(x) * sigmoid(logits). Either part is left out if its argument is None."""
    mine = share(team, rows)
    for at in range(mine.start * width, mine.stop * width, LANES):
        left = mine.stop * width - at
        value = load(x + at, left)
        if gelu is not None:
            value *= _normal(value)[0]
        if logits is not None:
            value *= sigmoid(load(logits + at, left))
        store(out + at, value, left)


@Kernel
def gate_backward(
    team: Team,
    x: Pointer,
    logits: Pointer,
    d_out: Pointer,
    d_x: Pointer,
    d_logits: Pointer,
    rows: int,
    width: int,
    gelu: bool | None,
) -> None:
    mine = share(team, rows)
    for at in range(mine.start * width, mine.stop * width, LANES):
        left = mine.stop * width - at
        value, slope, d_value = load(x + at, left), splat(1), load(d_out + at, left)
        if gelu is not None:
            below, density = _normal(value)
            value, slope = value * below, below + value * density
        if logits is not None:
            opening = sigmoid(load(logits + at, left))
            d_value *= opening
            store(d_logits + at, d_value * value * (1 - opening), left)
        store(d_x + at, d_value * slope, left)


@Kernel
def relu(team: Team, x: Pointer, out: Pointer, rows: int, width: int) -> None:
    for at in share(team, rows * width):
        out[at] = max(x[at], 0)


@Kernel
def add_rows(team: Team, x: Pointer, other: Pointer, rows: int, width: int, stride: int) -> None:
    """With a stride of zero, `other` is a bias."""
    for row in share(team, rows):
        for at in range(0, width, LANES):
            add_into(x + (row * width + at), load(other + (row * stride + at), width - at), width - at)


@Kernel
def scale_channels(team: Team, x: Pointer, gains: Pointer, rows: int, width: int) -> None:
    for row in share(team, rows):
        for at in range(0, width, LANES):
            place, left = x + (row * width + at), width - at
            store(place, load(place, left) * load(gains + at, left), left)
