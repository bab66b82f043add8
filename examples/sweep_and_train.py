"""Search for settings unattended, then train with the best. Kill it, and the same command goes on.

python examples/sweep_and_train.py NOTES OUT [SECONDS]
"""

import sys

import pocketlm

notes, out, *seconds = sys.argv[1:]
found = pocketlm.sweep(notes, f"{out}/sweep", trials=12, time=float(*seconds or [5]), progress=True)
print(f"Trial {found['winner']} won, with {found['bits_per_byte']:.3f} bits per byte on unseen text.")
print("The model is in", pocketlm.train(notes, f"{out}/model", config=found["config"], overwrite=True)["out"])
