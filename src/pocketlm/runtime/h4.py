"""H4 attention's part of a program."""

import numpy as np

from ..config.h4 import MAX_LOG_TEMPERATURE, H4Settings
from ..formats.files import damaged
from ..kernels.chamber_tree import tree_offsets
from ..kernels.cpu import h4, sphere, tree_kernels, tree_search
from ..kernels.cpu.attention import BLOCK
from ..kernels.cpu.kernel import padded
from ..kernels.cpu.matmul import PANEL
from ..kernels.cpu.target import LANES
from ..kernels.cpu.tree import FAN
from ..kernels.geometry import CHAMBERS
from .builder import CHUNK, Builder
from .program import ROWS

DENSE_LENGTH = 2048  # up to about here, reading every key is as fast as searching


def temperatures(log_temperatures: np.ndarray) -> np.ndarray:
    return np.exp(log_temperatures.clip(max=MAX_LOG_TEMPERATURE))


def attention(builder: Builder, name: str, settings: H4Settings, x: np.ndarray) -> np.ndarray:
    (heads, size), context = settings.shape, builder.config.context
    qkv, pitch = builder.project(f"{name}.qkv", x, settings.parts, False), h4.pitch_for(context)
    shapes = {
        "nudge": (heads, 4, 4),
        "bonus": (heads, CHAMBERS),
        "roots": (4, 4),
        "log_temperature": (heads,),
    }
    nudge, bonus, roots, logs = weights = [
        builder.tensor(f"{name}.{part}", *shape) for part, shape in shapes.items()
    ]
    if not all(np.isfinite(weight).all() for weight in weights):
        raise damaged(builder.stored.path, f"{name} has weights that are not finite")
    bonus = bonus - bonus.max(1, keepdims=True)  # softmax ignores a shift, and e^bias cannot overflow
    points = builder.points[name] = builder.allocate(heads, sphere.ROWS, pitch)
    builder.program.add(
        sphere.place, qkv, nudge, bonus, roots, builder.position, points, 1, ROWS, heads, qkv.shape[1], pitch
    )

    dense_length = min(context, {"auto": DENSE_LENGTH, "tree": 0, "dense": context}[settings.search])
    # Reading the values is most of the work, so a packed model keeps them in bfloat16.
    floats = heads * dense_length * padded(size, LANES)
    dtype = np.uint16 if builder.stored.packed else np.float32
    values = builder.allocate(floats + PANEL, dtype=dtype)
    mixed = builder.shared("mixed", CHUNK, heads * size)
    inputs, sizes = (qkv, points, temperatures(logs)), (ROWS, heads, size, pitch, dense_length)
    scratch = builder.scratch(BLOCK * (1 + h4.pitch_for(dense_length)))
    builder.program.add(h4.attend_cached, *inputs, values, builder.position, mixed, *scratch, *sizes)
    if dense_length < context:
        builder.rewindable = dense_length  # a tree cannot forget
        trees = builder.allocate(heads, tree_offsets(context, size)[-1])
        scratch = builder.scratch(padded(size, FAN) + tree_search.scratch_size(settings.top_k))
        arguments = (
            *inputs,
            roots,
            trees,
            builder.position,
            mixed,
            *scratch,
            *sizes,
            trees.shape[1],
            context,
        )
        builder.program.add(tree_kernels.attend_by_tree, *arguments, settings.top_k, settings.far_field)
    return builder.project(f"{name}.out", mixed, (builder.config.width,), False)
