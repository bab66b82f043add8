"""Run kernels on several threads: a list of them on our own, or one on the host library's OpenMP team."""

import ctypes
import functools
import struct
import sys
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .kernel import Kernel, Team, compile_callback, inline
from .target import FEATURES
from .vector import I32, I64, Pointer, call

_SPINS_BEFORE_YIELDING = 500
_ARRIVED, _ABANDONED = 0, 16  # words of the control block, a cache line or more apart
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


@intrinsic
def _enter(_typing: Any, words: Any, thread: Any, threads: Any) -> Any:
    """Make the call that `Kernel.bind` wrote at `words`."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [values[0].type, I64, I64])
        entry = builder.inttoptr(builder.load(values[0]), kind.as_pointer())
        builder.call(entry, [builder.gep(values[0], [I64(1)]), values[1], values[2]])

    return types.none(words, types.int64, types.int64), emit


@intrinsic
def _ask(_typing: Any, address: Any) -> Any:
    """Call the C function `int f(void)` at an address."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(I32, []).as_pointer()), [])

    return types.int32(types.int64), emit


@intrinsic
def _increment(_typing: Any, counter: Any) -> Any:
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        builder.atomic_rmw("add", values[0], I64(1), "acq_rel")

    return types.none(counter), emit


@intrinsic
def _observe(_typing: Any, counter: Any) -> Any:
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        return builder.load_atomic(values[0], "acquire", 8)

    return types.int64(counter), emit


@intrinsic
def _relax(_typing: Any, give_way: Any) -> Any:
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        if "sse2" in FEATURES:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        with builder.if_then(values[0], likely=False):
            call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)

    return types.none(types.boolean), emit


@inline
def _wait_for_all(control: Pointer, arrivals: int) -> bool:
    """A spinning barrier: kernels last microseconds, and waking a sleeping thread takes tens of them."""
    _increment(control + _ARRIVED)
    spins = 0
    while _observe(control + _ARRIVED) < arrivals:
        spins += 1
        _relax(spins > _SPINS_BEFORE_YIELDING)
        if _observe(control + _ABANDONED):
            return False
    return True


@Kernel
def _run_calls(
    team: Team, words: Pointer, starts: Pointer, calls: int, repeats: int, stop: Pointer, control: Pointer
) -> None:
    thread, threads = team
    arrivals = 0
    for _ in range(repeats):
        for index in range(calls):
            _enter(words + starts[index], thread, threads)
            arrivals += threads
            if threads > 1 and not _wait_for_all(control, arrivals):
                return
        if stop[0]:
            return


def run_on_threads(bound: bytes, threads: int, control: np.ndarray | None = None) -> None:
    """Make one bound call on `threads` threads, this one included."""
    entry, words = _Entry(struct.unpack_from("q", bound)[0]), bound[8:]
    workers = [threading.Thread(target=entry, args=(words, index, threads)) for index in range(1, threads)]
    try:
        for worker in workers:
            worker.start()
        entry(words, 0, threads)
    except BaseException:
        # Ctrl-C can land before this thread joins in, and the others would wait for it for ever.
        if control is not None:
            control[_ABANDONED] = 1
        raise
    finally:
        for worker in workers:
            if worker.is_alive():
                worker.join()


def run_calls(words: np.ndarray, starts: np.ndarray, repeats: int, stop: np.ndarray, threads: int) -> None:
    """Run bound calls in order, with a barrier after each, `repeats` times or until one sets `stop[0]`."""
    control = np.zeros(2 * _ABANDONED, np.int64)
    run_on_threads(_run_calls.bind(words, starts, len(starts), repeats, stop, control), threads, control)


def _openmp_member(words: Pointer) -> None:
    _enter(words + 2, _ask(words[0]), _ask(words[1]))


class OpenMP:
    """The OpenMP team of a loaded library. Sharing PyTorch's keeps two pools from fighting over the cores."""

    def __init__(self, library: str) -> None:
        symbols = ctypes.CDLL(library)
        self._parallel = symbols.GOMP_parallel
        self._parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
        self._parallel.restype = None
        queries = (symbols.omp_get_thread_num, symbols.omp_get_num_threads)
        self._header = struct.pack("2P", *(ctypes.cast(query, ctypes.c_void_p).value for query in queries))
        self._member = compile_callback(_openmp_member, types.void(types.CPointer(types.int64)))

    def run(self, bound: bytes, threads: int) -> None:
        self._parallel(self._member.address, self._header + bound, threads, 0)


@functools.cache
def openmp_of(library: str) -> OpenMP | None:
    return OpenMP(library) if hasattr(ctypes.CDLL(library), "GOMP_parallel") else None
