"""Compile each Triton kernel to machine code, with the arguments that its wrapper really gives it."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pocketlm.kernels.cuda import h4, memory, quantise, state_space

POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int32: "*i32"}
SHARED_MEMORY = 99 * 1024  # of the smallest Ampere cards


def build(kernel, _grid, *arguments, num_warps=4, **constants):
    types = [POINTERS[value.dtype] if isinstance(value, torch.Tensor) else "i32" for value in arguments]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    for version in (80, 90):
        source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", version, 32)
        compiled = triton.compile(source, target, {"num_warps": num_warps})
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY
        print(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}@sm_{version}")


def leaf(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


for module in (h4, memory, quantise, state_space):
    module.launch = build
places, low = torch.zeros(1, 4, dtype=torch.long), torch.bfloat16
for output in (
    state_space.recurrence(leaf(1, 4, 16), leaf(16, 16), torch.zeros(3, 16), places),
    state_space.recurrence(leaf(1, 4, 64), leaf(64, 64), None, places),
    memory.memory(
        leaf(1, 4, 64, dtype=low), leaf(1, 4, 32, dtype=low), leaf(1, 4, 1, 3), leaf(1, 1, 32, 32), True
    )[0],
    h4.attend(leaf(1, 1, 4, 5), leaf(1, 1, 4, 5), leaf(1, 1, 4, 32, dtype=low), places),
    quantise.round_activations(leaf(4, 256, dtype=low)),
    quantise.round_weights(leaf(4, 256), (4,)),
):
    output.sum().backward()
