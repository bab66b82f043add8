"""Each mixer's part of a program: a function from the buffer of its input to the buffer of its output."""

import numpy as np

from ..config.mixers import AttentionSettings, ConvSettings
from ..kernels.cpu import cached_attention, rotary
from ..kernels.cpu.conv import keep_last_rows, short_conv
from ..kernels.cpu.kernel import padded
from ..kernels.cpu.matmul import PANEL
from .builder import CHUNK, Builder
from .program import ROWS


def attention(builder: Builder, name: str, settings: AttentionSettings, x: np.ndarray) -> np.ndarray:
    heads, kv_heads, size = settings.shape
    config, program, packed = builder.config, builder.program, builder.stored.packed
    qkv = builder.project(f"{name}.qkv", x, (heads * size, kv_heads * size, kv_heads * size), settings.bias)
    gains = builder.tensor(f"{name}.gains", 2, size) if settings.qk_norm else None
    table = rotary.rotation_table(config.context, size, settings.rotary_base) if settings.rotary else None
    program.add(
        rotary.rotate, qkv, gains, table, builder.places, qkv, ROWS, *settings.shape, settings.qk_norm_eps
    )

    # Deep in a context, reading the cache is most of the work, so a packed model keeps it in int8.
    capacity, dtype = padded(config.context, PANEL), np.int8 if packed else np.float32
    keys = builder.allocate(kv_heads, capacity * size, dtype=dtype)
    values = builder.allocate(kv_heads, capacity * padded(size, PANEL), dtype=dtype)
    cache = (keys, values, builder.allocate(kv_heads, 2, capacity), builder.position)
    sizes, mixed = (ROWS, *settings.shape, capacity), builder.shared("mixed", CHUNK, heads * size)
    scratch = builder.scratch(cached_attention.scratch_size(capacity))
    program.add(cached_attention.remember, qkv, *cache, *sizes, packed)
    program.add(cached_attention.attend_cached, qkv, *cache, mixed, *scratch, *sizes)
    return builder.project(f"{name}.out", mixed, (config.width,), settings.bias)


def conv_input(builder: Builder, taps: int, width: int) -> np.ndarray:
    """A buffer whose last CHUNK rows take a convolution's input, after the rows it remembers."""
    recent = builder.allocate(taps - 1 + CHUNK, width)
    builder.states.append(recent[:-CHUNK])
    return recent


def add_conv(builder: Builder, recent: np.ndarray, taps: np.ndarray, gated: bool | None = None) -> np.ndarray:
    (count, channels), parents = taps.shape, np.arange(len(recent), dtype=np.int64) - 1
    mixed = builder.shared("mixed", CHUNK, channels)
    builder.program.add(short_conv, recent, taps, parents, mixed, 1, ROWS, channels, count, gated, count - 1)
    builder.program.add(keep_last_rows, recent, ROWS, count - 1, recent.shape[1])
    return mixed


def conv(builder: Builder, name: str, settings: ConvSettings, x: np.ndarray) -> np.ndarray:
    width = builder.config.width
    channels = settings.mixer_dim or width
    bcx = conv_input(builder, settings.taps, 3 * channels)
    builder.linear(f"{name}.bcx", width, (channels,) * 3, settings.bias)(x, bcx[-CHUNK:])
    mixed = add_conv(builder, bcx, builder.tensor(f"{name}.taps", settings.taps, channels), gated=True)
    return builder.project(f"{name}.out", mixed, (width,), settings.bias)
