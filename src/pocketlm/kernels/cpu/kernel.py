"""Compile a Python function to a machine-code kernel with one calling convention, cached on disk.

A kernel is `function(team, *arguments)`. Every thread of a team calls it and does its share. Arrays and
tensors arrive as pointers to their first element, and a kernel is compiled once for each mix of types.
All kernels are entered as `entry(words, thread, threads)`, so one launcher can run any list of them.
"""

import functools
import hashlib
import logging
import pickle
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import platformdirs
from llvmlite import ir
from numba import types
from numba.core import config
from numba.extending import intrinsic

from .target import INTEGER_DOT
from .vector import I64, Pointer

Team = tuple[int, int]  # this thread's number, and how many there are

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_INTERNAL = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
_ELEMENTS = {"bfloat16": types.uint16}

helper: Callable[[Any], Any] = numba.njit(**_INTERNAL)
inline: Callable[[Any], Any] = numba.njit(forceinline=True, **_INTERNAL)


@functools.cache
def cache_folder() -> Path:
    """Numba notices changes to a function's own file only, so the folder is named after all of ours."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = Path(config.CACHE_DIR) if config.CACHE_DIR else platformdirs.user_cache_path("pocketlm")
    return root / f"{INTEGER_DOT}-{hashlib.sha256(sources).hexdigest()[:16]}"


@functools.cache
def _announce_compiling() -> None:
    logging.getLogger(__name__).info(
        "Compiling the kernels that this job is the first to need; later runs reuse them."
    )


def compile_callback(function: Callable[..., Any], signature: Any) -> Any:
    """A C callback, loaded from the disk cache or compiled into it."""
    folder, configured = cache_folder(), config.CACHE_DIR
    config.CACHE_DIR = str(folder)
    try:
        callback = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    except (OSError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError):
        # The cache is cut short, full or read-only. The next run makes this entry again, if it can.
        with suppress(OSError):
            for path in folder.rglob(f"*.{function.__qualname__}-*"):
                path.unlink()
        callback = numba.cfunc(signature, **_OPTIONS)(function)
    finally:
        config.CACHE_DIR = configured
    if not callback.cache_hits:
        _announce_compiling()
    return callback


def _numba_type(kind: Any) -> Any:
    scalars = {int: types.int64, bool: types.int64, float: types.float32, type(None): types.none}
    if isinstance(kind, type):
        return scalars[kind]
    name = str(kind).removeprefix("torch.")
    return types.CPointer(_ELEMENTS.get(name) or numba.from_dtype(np.dtype(name)))


def _unpacker(kinds: list[Any]) -> Any:
    """An intrinsic that reads typed arguments from 64-bit words."""
    arguments = types.Tuple(kinds)

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        items = []
        for index, kind in enumerate(kinds):
            word = builder.gep(values[0], [I64(index)])
            items.append(builder.load(builder.bitcast(word, context.get_value_type(kind).as_pointer())))
        return context.make_tuple(builder, arguments, items)

    return intrinsic(lambda _typing, words: (arguments(words), emit))


_body: Any = None
_unpack: Any = None


def _entry(words: Pointer, thread: int, threads: int) -> None:
    """A template: each kernel gets a copy whose globals hold its own `_body` and `_unpack`."""
    _body((thread, threads), *_unpack(words))


ENTRY_SIGNATURE = types.void(types.CPointer(types.int64), types.int64, types.int64)


class Kernel:
    """The decorator for kernels."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._compiled: dict[tuple[Any, ...], tuple[Any, struct.Struct]] = {}

    def bind(self, *arguments: Any) -> bytes:
        """One call as 64-bit words: the entry's address, then the arguments. Keep the arrays alive."""
        kinds, words = [], []
        for argument in arguments:
            kind = type(argument)
            if kind is np.ndarray:
                kind, argument = argument.dtype, argument.ctypes.data
            elif argument is None:
                argument = 0
            elif kind not in (int, float, bool):
                kind, argument = argument.dtype, argument.data_ptr()
            kinds.append(kind)
            words.append(argument)
        key = tuple(kinds)
        if key not in self._compiled:
            self._compiled[key] = self._compile([_numba_type(kind) for kind in kinds])
        callback, layout = self._compiled[key]
        return layout.pack(callback.address, *words)

    def _compile(self, kinds: list[Any]) -> tuple[Any, struct.Struct]:
        # Globals rather than a closure: Numba's cache key pickles closures, and these don't pickle stably.
        scope = {"__name__": __name__, "_body": helper(self._function), "_unpack": _unpacker(kinds)}
        entry = FunctionType(_entry.__code__, scope)
        variant = hashlib.sha256(f"{self._function.__module__}{kinds}".encode()).hexdigest()[:12]
        entry.__qualname__ = f"{self._function.__name__}_{variant}"
        layout = "q" + "".join("f4x" if kind == types.float32 else "q" for kind in kinds)
        return compile_callback(entry, ENTRY_SIGNATURE), struct.Struct(f"={layout}")


@inline
def share(team: Team, count: int) -> range:
    """This thread's part of range(count). A single item goes to thread 0."""
    thread, threads = team
    return range((count * thread + threads - 1) // threads, (count * (thread + 1) + threads - 1) // threads)


@inline
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def padded(count: int, multiple: int) -> int:
    """`round_up` for Python callers."""
    return int(round_up.py_func(count, multiple))
