"""The recurrence h[t] = keep[t] A h[t-1] + x[t] of Gamma and DPLR, with its state in registers.

The products on either side of it are left to cuBLAS. The gradient is the same recurrence, backwards and
with A transposed. A long row is cut into chunks that run side by side, twice: first from zero, to learn what
each adds, and then from the state that really enters it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from ..portable_scans import doubled
from .launch import block, launch

LONGEST_UNCUT, CHUNK = 1024, 256


@triton.jit(do_not_specialize=["time", "length"])
def _scan(
    x: tl.tensor,
    keep: tl.tensor,
    entering: tl.tensor,
    transition: tl.tensor,
    out: tl.tensor,
    time: tl.tensor,
    length: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    RANK: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    """`transition` is the factors of `System`, or A itself if RANK is negative.

    The even and the odd states are kept apart, so that turning a pair moves nothing between lanes.
    """
    chunk, row = tl.program_id(1), tl.program_id(0).to(tl.int64)
    evens = 2 * tl.arange(0, BLOCK)
    has_even, has_odd = evens < SIZE, evens + 1 < SIZE
    first = entering + (row * tl.num_programs(1) + chunk) * SIZE + evens
    even, odd = tl.load(first, has_even, 0.0), tl.load(first + 1, has_odd, 0.0)
    if RANK < 0:
        cells = transition + evens[:, None] * SIZE + evens[None, :]
        even_of_even = tl.load(cells, has_even[:, None] & has_even[None, :], 0.0)
        even_of_odd = tl.load(cells + 1, has_even[:, None] & has_odd[None, :], 0.0)
        odd_of_even = tl.load(cells + SIZE, has_odd[:, None] & has_even[None, :], 0.0)
        odd_of_odd = tl.load(cells + SIZE + 1, has_odd[:, None] & has_odd[None, :], 0.0)
    else:
        own_even, own_odd = (
            tl.load(transition + evens, has_even, 0.0),
            tl.load(transition + evens + 1, has_odd, 0.0),
        )
        into_even = tl.load(transition + SIZE + evens, has_odd, 0.0)
        into_odd = tl.load(transition + SIZE + evens + 1, has_odd, 0.0)
        ranks = tl.arange(0, triton.next_power_of_2(RANK))[:, None]
        columns = transition + (2 + ranks) * SIZE + evens[None, :]
        low_even = tl.load(columns, (ranks < RANK) & has_even[None, :], 0.0)
        low_odd = tl.load(columns + 1, (ranks < RANK) & has_odd[None, :], 0.0)
    for step in tl.range(chunk * length, tl.minimum(time, (chunk + 1) * length), num_stages=4):
        token = row * time + (time - 1 - step if BACKWARDS else step)
        kept, places = tl.load(keep + row * time + step), token * SIZE + evens
        added_even, added_odd = tl.load(x + places, has_even, 0.0), tl.load(x + places + 1, has_odd, 0.0)
        if RANK < 0:
            even, odd = (
                tl.sum(even_of_even * even[None, :] + even_of_odd * odd[None, :], 1),
                tl.sum(odd_of_even * even[None, :] + odd_of_odd * odd[None, :], 1),
            )
        else:
            if BACKWARDS:
                even, odd = own_even * even + into_odd * odd, own_odd * odd + into_even * even
            along = tl.sum(low_even * even[None, :] + low_odd * odd[None, :], 1)[:, None]
            even, odd = even - tl.sum(along * low_even, 0), odd - tl.sum(along * low_odd, 0)
            if not BACKWARDS:
                even, odd = own_even * even + into_even * odd, own_odd * odd + into_odd * even
        even, odd = kept * even + added_even, kept * odd + added_odd
        tl.store(out + places, even, has_even)
        tl.store(out + places + 1, odd, has_odd)


def _run(x: Tensor, keep: Tensor, matrix: Tensor, factors: Tensor | None, backwards: bool) -> Tensor:
    """`keep` and `matrix` are as the scan meets them: backwards, reversed and transposed."""
    (batch, time, size), out = x.shape, torch.empty_like(x)
    length = time if time <= LONGEST_UNCUT else CHUNK
    chunks, transition = -(-time // length), (matrix if factors is None else factors).contiguous()
    constants = {"SIZE": size, "BLOCK": block((size + 1) // 2, 2), "BACKWARDS": backwards}
    constants |= {"RANK": -1 if factors is None else len(factors) - 2}
    constants |= {"num_warps": 4 if factors is None and size > 32 else 1}
    entering = x.new_zeros(batch, chunks, size)
    launch(_scan, (batch, chunks), x, keep, entering, transition, out, time, length, **constants)
    if chunks > 1:
        ends = torch.arange(1, chunks, device=x.device) * length - 1
        broken = keep[:, : (chunks - 1) * length].unflatten(1, (-1, length)).amin(2) == 0
        index = torch.arange(chunks - 1, device=x.device)
        depth = index - torch.where(broken, index, 0).cummax(1).values
        added, power = (
            out[:, time - 1 - ends if backwards else ends],
            torch.linalg.matrix_power(matrix, length),
        )
        entering = functional.pad(doubled(added, power, depth), (0, 0, 1, 0)).contiguous()
        launch(_scan, (batch, chunks), x, keep, entering, transition, out, time, length, **constants)
    return out


class Recurrence(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, factors: Tensor | None, depth: Tensor) -> Tensor:
        keep = (depth > 0).float().contiguous()
        states = _run(x.contiguous(), keep, matrix, factors, False)
        ctx.save_for_backward(states, keep, matrix, factors)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> Any:
        states, keep, matrix, factors = ctx.saved_tensors
        d_x = _run(d_states.contiguous(), keep.roll(-1, 1).flip(1).contiguous(), matrix.T, factors, True)
        # The factors get their gradient through the matrix, which is built from them.
        d_matrix = (d_x * keep[..., None]).flatten(0, 1).T @ states.roll(1, 1).flatten(0, 1)
        return d_x, d_matrix, None, None


recurrence = Recurrence.apply
