"""Recurrences in plain PyTorch, for any device, with no Python loop over the tokens."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .constants import constant
from .layout import Layout
from .portable import pick_rows
from .systems import System


def _partners(size: int, device: torch.device) -> Tensor:
    return (torch.arange(size, device=device) ^ 1).clamp(max=size - 1)


def transition_matrix(system: System) -> Tensor:
    if system.dense is not None:
        return system.dense
    diagonal, beside, columns = system.factors[0], system.factors[1], system.factors[2:]
    identity = torch.eye(len(diagonal), dtype=diagonal.dtype, device=diagonal.device)
    contraction = identity - columns.T @ columns
    return (
        diagonal[:, None] * contraction
        + beside[:, None] * contraction[_partners(len(diagonal), diagonal.device)]
    )


def doubled(added: Tensor, transition: Tensor, depth: Tensor) -> Tensor:
    """The states, from what each token adds. Each round doubles the stretch of the past that they cover."""
    power, states, reach = transition.T, added, 1
    while reach < added.shape[1]:
        earlier = functional.pad(states[:, :-reach] @ power, (0, 0, reach, 0))
        states = states + (depth >= reach)[..., None] * earlier
        power, reach = power @ power, 2 * reach
    return states


def scan(
    u: Tensor, system: System, state: Tensor | None, layout: Layout, recur: Callable[..., Tensor] = doubled
) -> tuple[Tensor, Tensor]:
    transition, added = transition_matrix(system), u @ system.write.T
    if state is not None:
        added = added + (layout.parent == -1)[..., None] * (state @ transition.T)[:, None]
    states = recur(added, transition, layout.depth)
    final = pick_rows(states, layout.last[:, None])[:, 0]
    if state is not None:
        final = torch.where(layout.last[:, None] < 0, state, final)
    return torch.addcmul(states @ system.read.T, u, system.skip), final


def _roots(time: int, like: Tensor) -> Tensor:
    """The delay z at each frequency of a real transform of twice the length."""
    angles = torch.arange(time + 1, dtype=like.dtype, device=like.device) * (-math.pi / time)
    return torch.polar(torch.ones_like(angles), angles)


def _resolvents(transition: Tensor, z: Tensor) -> Tensor:
    """(I - z A)⁻¹ as [frequencies, size, size]."""
    return torch.linalg.inv_ex(torch.eye(len(transition), device=z.device) - z[:, None, None] * transition)[0]


def _solve_by_woodbury(factors: Tensor, z: Tensor, spectrum: Tensor) -> Tensor:
    """(I - z A)⁻¹ on [batch, size, frequencies], where I - z A = (I - z R) + z (R P) Pᵀ."""
    diagonal, beside, columns = factors[0, :, None], factors[1, :, None], factors[2:, :, None]
    partners = _partners(len(diagonal), z.device)
    determinant = (1 - z * diagonal) ** 2 + (z * beside) ** 2
    own, other = (1 - z * diagonal) / determinant, z * beside / determinant
    turned = diagonal * columns + beside * columns[:, partners]
    pulled = z * (own * turned + other * turned[:, partners])
    coupling = torch.eye(len(columns), device=z.device) + torch.einsum(
        "rn,snf->frs", factors[2:] + 0j, pulled
    )
    corrections = torch.einsum("snf,fsr->rnf", pulled, torch.linalg.inv_ex(coupling)[0])
    solved = torch.addcmul(own * spectrum, other, spectrum.index_select(1, partners))
    along = torch.view_as_complex((factors[2:] @ torch.view_as_real(solved).flatten(2)).unflatten(2, (-1, 2)))
    for index, correction in enumerate(corrections):
        solved = torch.addcmul(solved, -correction, along[:, index, None])
    return solved


def fft_scan(u: Tensor, system: System, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Solve the recurrence on a ring of twice the length, then take off what came round the ring."""
    time, transition, z = u.shape[1], transition_matrix(system), _roots(u.shape[1], u)
    driven = system.write @ u.mT
    if state is not None:
        driven = driven + functional.pad((state @ transition.T)[..., None], (0, time - 1))
    spectrum = torch.fft.rfft(driven, 2 * time)
    if system.factors is None:
        spectrum = torch.einsum("fmn,bnf->bmf", _resolvents(transition, z), spectrum)
    else:
        spectrum = _solve_by_woodbury(system.factors, z, spectrum)
    (ring, wrapped), far = (
        torch.fft.irfft(spectrum, 2 * time).mT.chunk(2, 1),
        torch.linalg.matrix_power(transition, time),
    )
    outputs = ring @ system.read.T - wrapped @ (system.read @ far).T
    return torch.addcmul(outputs, u, system.skip), ring[:, -1] - wrapped[:, -1] @ far.T


def transfer_scan(u: Tensor, system: System, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Build the whole response at every frequency. The state counts as further inputs and outputs."""
    (_, time, width), transition, z = u.shape, transition_matrix(system), _roots(u.shape[1], u)
    identity = torch.eye(len(transition), dtype=u.dtype, device=u.device)
    inputs, write, read = u, system.write, torch.cat([system.read, identity])
    if state is not None:
        inputs = torch.cat([u, functional.pad(state[:, None], (0, 0, 0, time - 1))], 2)
        write = torch.cat([write, transition], 1)
    # z to the power of the length alternates between 1 and -1.
    signs = 1 - 2 * (torch.arange(time + 1, device=u.device) % 2)
    truncated = read - signs[:, None, None] * (read @ torch.linalg.matrix_power(transition, time))
    response = (truncated + 0j) @ _resolvents(transition, z) @ (write + 0j)
    spectrum = torch.einsum("foi,bfi->bfo", response, torch.fft.rfft(inputs, 2 * time, 1))
    outputs = torch.fft.irfft(spectrum, 2 * time, 1)[:, :time]
    return torch.addcmul(outputs[..., :width], u, system.skip), outputs[:, -1, width:]


def chunked_memory_scan(
    qk: Tensor, v: Tensor, gates: Tensor, state: Tensor, erases: bool
) -> tuple[Tensor, Tensor]:
    """All chunks advance together from an empty memory, beside an identity that records what they do to any
    other. Then the memories are handed from chunk to chunk. Each stage takes about √time rounds."""
    (batch, heads, size, depth), time = state.shape, v.shape[1]
    length = math.isqrt(time - 1) + 1
    extra = -time % length

    def chunked(x: Tensor, columns: int = 0) -> tuple[Tensor, ...]:
        return functional.pad(x, (0, columns, 0, 0, 0, extra)).unflatten(1, (-1, length)).unbind(2)

    queries, keys = qk.unflatten(-1, (2, heads, size)).unbind(2)
    hold = constant([1.0, 0.0, 0.0], gates)
    gates = torch.cat([gates, hold.expand(batch, extra, heads, 3)], 1).unflatten(1, (-1, length)).unbind(2)
    memory = functional.pad(torch.eye(size, dtype=v.dtype, device=v.device), (depth, 0))
    reads = []
    for q, k, value, gate in zip(
        chunked(queries), chunked(keys), chunked(v.unflatten(-1, (heads, depth)), size), gates, strict=True
    ):
        keep, shift, write = gate[..., None, None].unbind(-3)
        value = value[..., None, :] - keep * (k[..., None, :] @ memory) if erases else value[..., None, :]
        memory = (
            keep * memory + shift * functional.pad(memory, (0, 0, 1, -1)) + k[..., None] * (write * value)
        )
        reads.append(q[..., None, :] @ memory)
    entering = []
    for chunk in memory.unbind(1):
        entering.append(state)
        state = chunk[..., :depth] + chunk[..., depth:] @ state
    local, carried = torch.cat(reads, -2).split([depth, size], -1)
    outputs = local + carried @ torch.stack(entering, 1)
    return outputs.transpose(2, 3).flatten(1, 2)[:, :time].flatten(2), state
