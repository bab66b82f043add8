"""The E8 lattice, for arrays of shape [..., 8]."""

import numpy as np

from ..errors import PocketError
from .cpu import e8
from .cpu.kernel import Kernel
from .cpu.launch import run_on_threads
from .cpu.target import LANES

_BASIS = np.vstack([2 * np.eye(1, 8), np.eye(6, 8, 1) - np.eye(6, 8), np.full(8, 0.5)])
_INVERSE = np.linalg.inv(_BASIS)
_LARGEST = 2**19  # float32 holds the sum of eight such coordinates, and its halves
_SHRINK = 0.98


def side_by_side(rows: np.ndarray) -> np.ndarray:
    """[count, size] to [count / LANES, size, LANES], as the kernels read them."""
    padded = np.pad(rows, [(0, -len(rows) % LANES), (0, 0)])
    return np.ascontiguousarray(padded.reshape(-1, LANES, rows.shape[1]).transpose(0, 2, 1))


def _points(kernel: Kernel, rows: np.ndarray) -> np.ndarray:
    tiles = side_by_side(rows)
    out = np.empty((len(tiles), 8, LANES), np.float32)
    run_on_threads(kernel.bind(tiles, out, len(tiles)), 1)
    return out.transpose(0, 2, 1).reshape(-1, 8)[: len(rows)]


def nearest_e8(points: np.ndarray) -> np.ndarray:
    """The nearest lattice point to each, in float32."""
    points = np.asarray(points, np.float32)
    if points.shape[-1:] != (8,) or not (np.abs(points) <= _LARGEST).all():
        raise PocketError(f"E8 points have 8 coordinates within ±{_LARGEST}: reshape or rescale them")
    return _points(e8.nearest, points.reshape(-1, 8)).reshape(points.shape)


def decode(codes: np.ndarray) -> np.ndarray:
    """[count, 4] bytes to [count, 8] points."""
    return _points(e8.decode, codes.view(np.int8))


def encode(points: np.ndarray) -> np.ndarray:
    """[count, 8] to [count, 4] bytes. A point too far out for the code is drawn in until it fits."""
    codes, pending = np.empty((len(points), 4), np.int8), np.arange(len(points))
    reach = e8.MODULUS  # the covering radius of the coarse lattice: nothing longer has a code
    points = points * (reach / np.linalg.norm(points, axis=1, keepdims=True).clip(reach))
    while len(pending):
        nearest = nearest_e8(points)
        digits = np.rint(np.einsum("pi,ij->pj", nearest, _INVERSE)).astype(int) % e8.MODULUS
        codes[pending] = (digits[:, ::2] + e8.MODULUS * digits[:, 1::2]).astype(np.uint8).view(np.int8)
        wrapped = (decode(codes[pending]) != nearest).any(1)
        pending, points = pending[wrapped], points[wrapped] * _SHRINK
    return codes
