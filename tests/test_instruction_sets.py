"""Every instruction set that this CPU can run gives the same results, down to the portable fallback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pocketlm.kernels.cpu import target

HERE = Path(__file__).parent


def rerun(name, *selection):
    features = ",".join(f"+{feature}" for feature in sorted(target.INTEGER_DOTS[name]))
    forced = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "EXPECTED_INTEGER_DOT": name}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *selection]
    result = subprocess.run(command, cwd=HERE, env=os.environ | forced, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", [name for name in target.INTEGER_DOTS if name != target.INTEGER_DOT])
def test_runtime_kernels(name):
    if not target.INTEGER_DOTS[name] <= target.FEATURES:
        pytest.skip(f"this CPU lacks {name}")
    rerun(name, "test_runtime_kernels.py")


def test_whole_models_on_the_portable_fallback():
    rerun("portable", "test_mixer_contract.py", "-k", "runtime and float or ternary-attention")
