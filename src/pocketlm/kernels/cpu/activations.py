"""What stands between the two matrices of a feed-forward layer."""

import math

from .kernel import Kernel, Team, share
from .rows import add_into, sigmoid
from .target import LANES
from .vector import Pointer, load, store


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


@Kernel
def gelu(team: Team, x: Pointer, out: Pointer, rows: int, width: int) -> None:
    for at in share(team, rows * width):
        out[at] = 0.5 * x[at] * (1 + math.erf(x[at] * math.sqrt(0.5)))


@Kernel
def relu(team: Team, x: Pointer, out: Pointer, rows: int, width: int) -> None:
    for at in share(team, rows * width):
        out[at] = max(x[at], 0)


@Kernel
def add_bias(team: Team, x: Pointer, bias: Pointer, rows: int, width: int) -> None:
    for row in share(team, rows):
        for at in range(0, width, LANES):
            add_into(x + (row * width + at), load(bias + at, width - at), width - at)
