"""A folder of notes to a ternary model that runs in llama.cpp.

python examples/notes_to_llama_cpp.py NOTES OUT [SECONDS]
"""

import sys
from importlib.util import find_spec

import pocketlm

notes, out, *seconds = sys.argv[1:]
trained = pocketlm.train(notes, f"{out}/model", ternary=True, time=float(*seconds or [60]), progress=True)
gguf = pocketlm.export(trained["out"], f"{out}/model.gguf", format="gguf")["out"]
print(f"{gguf}: {trained['bits_per_byte']:.2f} bits per byte")

if find_spec("llama_cpp"):
    from llama_cpp import Llama

    print("The" + Llama(gguf, n_ctx=0, verbose=False)("The", max_tokens=40)["choices"][0]["text"])
else:
    print(f'Run it with: llama-completion -m {gguf} -p "The" -n 40')
