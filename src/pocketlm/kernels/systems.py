"""From parameters to the matrices of a discrete system, in NumPy or PyTorch: `xp` is either module."""

import math
from typing import Any, NamedTuple

import numpy as np

from .cpu.kernel import padded
from .cpu.matmul import PANEL
from .cpu.target import LANES

STEP_RANGE = (0.001, 0.1)
FIRST_STEP = 0.01
_RATE_RANGE = (1e-4, 20.0)
_TAIL_TERMS = 12  # the exponential series at a step of 0.1 is exact to rounding by then


class System(NamedTuple):
    """h = A h + write u and y = read h + skip * u.

    A is `dense`, or comes as `factors` (a, b, then the columns of P): A = R (I - P Pᵀ), where R has a on its
    diagonal and b beside it, between the two members of each pair of states.
    """

    write: Any  # [size, width]
    read: Any  # [width, size]
    skip: Any  # [width]
    dense: Any = None  # [size, size]
    factors: Any = None  # [2 + rank, size]


def _like(xp: Any, values: np.ndarray, other: Any, dtype: Any = None) -> Any:
    if xp is np:
        return np.asarray(values, dtype or other.dtype)
    from .constants import constant  # the runtime uses this module too, and has no PyTorch

    return constant(values, other, dtype)


def _softplus(xp: Any, x: Any) -> Any:
    return xp.logaddexp(x, xp.zeros_like(x))


def _toeplitz(xp: Any, terms: Any, size: int) -> Any:
    """The lower-triangular matrix with `terms` down its diagonals. Tiny ones go, as denormals are slow."""
    lag = np.subtract.outer(np.arange(size), np.arange(size))
    terms = xp.where(xp.abs(terms) > 1e-20, terms, 0)
    return terms[_like(xp, np.abs(lag), terms, xp.int64)] * _like(xp, lag >= 0, terms)


def gamma_system(xp: Any, method: str, write: Any, read: Any, skip: Any, raw_step: Any) -> System:
    """A is -1 on the diagonal and 1 below it. `skip` and `raw_step` may be None."""
    size = len(write)
    step = (
        _like(xp, np.array(FIRST_STEP), write)
        if raw_step is None
        else xp.clip(_softplus(xp, raw_step), *STEP_RANGE)
    )
    lags = np.arange(size + _TAIL_TERMS)
    lag, first = _like(xp, lags, write), _like(xp, lags == 0, write)
    if method == "euler":
        transition, gain = (1 - step) * first + step * _like(xp, lags == 1, write), step * first
    elif method == "bilinear":
        inverse = xp.exp(lag * xp.log(step / (2 + step))) * 2 / (2 + step)
        transition, gain = 2 * inverse - first, step * inverse
    else:
        log_factorials = _like(xp, np.array([math.lgamma(count + 1) for count in lags]), write)
        transition = xp.exp(lag * xp.log(step) - step - log_factorials)
        # The gain is one less the terms so far. Summing the rest instead avoids the cancellation.
        gain = _like(xp, lags > lags[:, None], write) @ transition
    skip = xp.zeros_like(write[0]) if skip is None else skip
    return System(_toeplitz(xp, gain, size) @ write, read, skip, dense=_toeplitz(xp, transition, size))


def ternary_mask(size: int, rank: int) -> np.ndarray:
    return np.array([1, 0, -1])[np.add.outer(np.arange(rank), np.arange(size)) % 3]


def dplr_system(
    xp: Any, write: Any, read: Any, skip: Any, log_rates: Any, angles: Any, detuning: Any, amplitudes: Any
) -> System:
    """R and I - P Pᵀ are contractions whatever the parameters, so the state cannot grow by itself.

    Each pair of states has a rate of decay and an angle. The angle is learned as a multiple of the rate, so
    that an optimiser's step changes slow and fast pairs alike.
    """
    rank, size = amplitudes.shape
    states = np.arange(size)
    pair = _like(xp, states // 2, write, xp.int64)
    rates = xp.exp(xp.clip(log_rates, *(math.log(rate) for rate in _RATE_RANGE)))
    paired = _like(xp, states < size - size % 2, write)
    decay, angle = xp.exp(-rates)[pair], (angles + rates * detuning)[pair] * paired
    columns = _like(xp, ternary_mask(size, rank), write) * xp.clip(_softplus(xp, amplitudes), 0, 1e6)
    columns = columns / xp.sqrt(xp.clip((columns * columns).sum(), 1, None))
    beside = decay * xp.sin(angle) * _like(xp, 2 * (states % 2) - 1, write)
    factors = xp.concatenate([(decay * xp.cos(angle))[None], beside[None], columns])
    # This gain gives every state the same variance on white input.
    gain = xp.sqrt(-xp.expm1(-2 * rates))[pair]
    return System(gain[:, None] * write, read, skip, factors=factors)


def kernel_sizes(system: System) -> tuple[int, int, int, int]:
    """The width, the state size padded to panels and to vectors, and the rank."""
    (size, width), rank = system.write.shape, 0 if system.factors is None else len(system.factors) - 2
    # Rows a large power of two apart would crowd into a few of the cache's sets.
    stride = padded(size, PANEL) + PANEL * (padded(size, PANEL) % 128 == 0)
    return width, stride, padded(size, LANES), rank


def zero_padded(xp: Any, matrix: Any, rows: int, columns: int) -> Any:
    if matrix is None:
        return None
    out = xp.zeros((rows, columns), dtype=matrix.dtype)
    out[: matrix.shape[0], : matrix.shape[1]] = matrix
    return out


def scan_operands(xp: Any, system: System) -> tuple[Any, ...]:
    """The system as the CPU kernel's forward pass reads it."""
    width, size, _, rank = kernel_sizes(system)
    return (
        zero_padded(xp, system.write.T, width, size),
        zero_padded(xp, system.read.T, size, padded(width, PANEL)),
        zero_padded(xp, system.skip[None], 1, width),
        zero_padded(xp, None if system.dense is None else system.dense.T, size, size),
        zero_padded(xp, system.factors, 2 + rank, size),
    )
