"""Is the mixer in token_shift.py better than attention?

python examples/compare_a_mixer.py NOTES OUT [SECONDS]
"""

import sys
from pathlib import Path

import pocketlm

notes, out, *seconds = sys.argv[1:]
pocketlm.load_plugin(Path(__file__).with_name("token_shift.py"))
result = pocketlm.compare(
    notes, out, mixer=["attention", "shift,attention"], time=float(*seconds or [5]), progress=True
)
for arm in result["arms"]:
    print(f"{arm['name']}: {arm['mean']:.3f} bits per byte, {arm['verdict']}")
print("Open", pocketlm.report(out)["index"])
