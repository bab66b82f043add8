"""The instruction set that Numba compiles for.

Numba's own variables choose it: `NUMBA_CPU_NAME=generic` forces the portable kernels.
"""

import numpy as np
from numba.core import codegen, config


def _features() -> frozenset[str]:
    forced = config.CPU_FEATURES
    flags = codegen.get_host_cpu_features() if forced is None else forced
    found = {flag[1:] for flag in flags.split(",") if flag.startswith("+")}
    # LLVM does not report Arm's dot products, but NumPy does.
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    if forced is None and "ASIMDDP" in [*extensions.get("baseline", ()), *extensions.get("found", ())]:
        found.add("dotprod")
    return frozenset(found)


FEATURES = _features()

LANES = 16 if "avx512bw" in FEATURES else 8

# Integer dot products, best first, with the CPU features that each needs.
INTEGER_DOTS = {
    "avx512-vnni": {"avx512bw", "avx512vnni"},
    "avx512": {"avx512bw"},
    "avx-vnni": {"avx2", "avxvnni"},
    "avx2": {"avx2"},
    "neon-dot": {"dotprod"},
    "portable": set(),
}
INTEGER_DOT = next(name for name, needs in INTEGER_DOTS.items() if needs <= FEATURES)

NATIVE_BFLOAT16 = "avx512bf16" in FEATURES
