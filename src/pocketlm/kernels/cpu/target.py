"""The instruction set that Numba compiles for.

Numba's own variables choose it: `NUMBA_CPU_NAME=generic` forces the portable kernels.
"""

from numba.core import codegen, config

_flags = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))

LANES = 16 if "avx512bw" in FEATURES else 8

# Integer dot products, best first, with the CPU features that each needs.
INTEGER_DOTS = {
    "avx512-vnni": {"avx512bw", "avx512vnni"},
    "avx512": {"avx512bw"},
    "avx-vnni": {"avx2", "avxvnni"},
    "avx2": {"avx2"},
    "neon-dot": {"neon", "dotprod"},
    "portable": set(),
}
INTEGER_DOT = next(name for name, needs in INTEGER_DOTS.items() if needs <= FEATURES)

NATIVE_BFLOAT16 = "avx512bf16" in FEATURES
