"""flash-linear-attention's chunked kernels, for the memories that do not shift."""

import importlib

from torch import Tensor

_FORGOTTEN = 1e-12  # it takes the logarithm of `keep`, which is zero where a document starts


def memory(qk: Tensor, v: Tensor, gates: Tensor, state: Tensor, erases: bool) -> tuple[Tensor, Tensor]:
    operations, heads = importlib.import_module("fla.ops"), gates.shape[2]
    queries, keys = qk.to(v.dtype).unflatten(-1, (2, heads, -1)).unbind(2)
    values, decay, write = (
        v.unflatten(-1, (heads, -1)),
        gates[..., 0].clamp(min=_FORGOTTEN).log(),
        gates[..., 2],
    )
    options = {"g": decay, "scale": 1.0, "initial_state": state, "output_final_state": True}
    if erases:
        y, state = operations.chunk_gated_delta_rule(queries, keys, values, beta=write.to(v.dtype), **options)
    else:
        y, state = operations.chunk_simple_gla(
            queries, keys * write[..., None].to(v.dtype), values, **options
        )
    return y.flatten(2), state
