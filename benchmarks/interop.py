"""Exports and imports against llama.cpp and Transformers, and the harness against its own backend.

python benchmarks/interop.py web.jsonl.gz hellaswag-val.jsonl.gz mmlu/
"""

import gzip
import json
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from common import interleaved, print_header, print_row, run_parts, spread

import pocketlm
from pocketlm.data.documents import read_documents
from pocketlm.formats.reader import read_model
from pocketlm.nn.weights import backbone_of

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRAINED = {"float": (False, 128), "ternary 256": (True, 256), "ternary 128": (True, 128)}


def trained(texts, folder, name):
    if not (out := folder / name).exists():
        ternary, width = _TRAINED[name]
        shape = {"width": width, "layers": 3, "vocab_size": 2048, "text_limit": 1_000_000}
        (folder / "train.txt").write_text("\n".join(read_documents(texts[0])[:-200]), encoding="utf-8")
        pocketlm.train(folder / "train.txt", out, steps=150, context=256, ternary=ternary, set=shape)
    return out


@torch.no_grad()
def logits(texts, folder):
    """On the last pages of the text, which nothing here was trained on."""
    import llama_cpp
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "\n".join(read_documents(texts[0])[-200:])
    print_header("Model", "In", "Same ids", "Largest logit error", "Perplexity", "Same top token")
    for name in (*_TRAINED, PRETRAINED):
        with torch.enable_grad():
            source = name if name == PRETRAINED else trained(texts, folder, name)
        stored, count = read_model(source), 2 if name == PRETRAINED else 32
        ids = stored.tokenizer.encode(text)
        rows = torch.tensor(ids[: count * 257]).long().view(count, 257)
        pocketlm.export(source, folder / "model.gguf", format="gguf", overwrite=True)
        if (hf := source) != PRETRAINED:
            pocketlm.export(source, hf := folder / "hf", format="hf", overwrite=True)
        cache = {} if stored.config.ternary else {"type_k": 0, "type_v": 0}
        llama = llama_cpp.Llama(
            str(folder / "model.gguf"), n_ctx=256, logits_all=True, verbose=False, **cache
        )
        theirs = []
        for row in rows:
            llama.reset()
            llama.eval(row[:-1].tolist())
            theirs.append(torch.tensor(llama.scores[:256]))
        sides = {
            "llama.cpp": (llama.tokenize(text.encode(), add_bos=False), torch.stack(theirs)),
            "Transformers": (
                AutoTokenizer.from_pretrained(hf)(text, add_special_tokens=False, verbose=False).input_ids,
                AutoModelForCausalLM.from_pretrained(hf, dtype=torch.float32)(rows[:, :-1]).logits,
            ),
        }
        ours = backbone_of(stored)(rows[:, :-1])[0]
        for side, (their_ids, found) in sides.items():
            a, b = (
                torch.nn.functional.cross_entropy(x.flatten(0, 1), rows[:, 1:].flatten())
                for x in (found, ours)
            )
            error, same = (found - ours).abs().max() / ours.abs().max(), found.argmax(2) == ours.argmax(2)
            figures = (f"{error:.0e}", f"{(a - b).expm1():+.3%}", f"{same.float().mean():.1%}")
            print_row(name, side, their_ids == ids.tolist(), *figures)


def define_tasks(texts, folder):
    """Local definitions, with the prompts of the harness's own."""
    hellaswag = {
        "task": "local_hellaswag",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(texts[1].resolve())}},
        **{"doc_to_text": "ctx", "doc_to_choice": "endings", "doc_to_target": "{{label|int}}"},
    }
    files = {"data_files": {"test": str(texts[2].resolve() / "*_test.csv")}}
    mmlu = {
        "task": "local_mmlu",
        "dataset_path": "csv",
        "dataset_kwargs": files | {"names": ["question", *"ABCD", "answer"], "keep_default_na": False},
        "doc_to_text": "{{question.strip()}}\nA. {{A}}\nB. {{B}}\nC. {{C}}\nD. {{D}}\nAnswer:",
        **{"doc_to_choice": list("ABCD"), "doc_to_target": "{{'ABCD'.index(answer)}}"},
    }
    (tasks := folder / "tasks").mkdir(exist_ok=True)
    for task in (hellaswag, mmlu):
        task |= {"test_split": "test", "output_type": "multiple_choice"}
        (tasks / f"{task['task']}.yaml").write_text(json.dumps(task))
    return tasks


def tasks(texts, folder):
    print_header("Model", "Task", "Questions", "Accuracy", "By length", "Chance")
    for model, limit in ((trained(texts, folder, "float"), None), (PRETRAINED, 100)):
        names = ["local_hellaswag", "local_mmlu"][: 1 if limit else 2]
        found = pocketlm.eval(model, tasks=names, include_path=define_tasks(texts, folder), limit=limit)
        for name, row in found["tasks"].items():
            figures = (f"{row[key]:.3f}" for key in ("acc", "acc_norm", "chance"))
            print_row(getattr(model, "name", model), name, row["questions"], *figures)


def speed(texts, folder):
    """HellaSwag's requests, tokenizing included. The peer gets float32 and its best batch size."""
    from lm_eval.models.huggingface import HFLM

    from pocketlm.interop.harness import PocketLM

    rows = [json.loads(line) for line in gzip.decompress(texts[1].read_bytes()).splitlines()]
    rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))]
    pocketlm.export(trained(texts, folder, "float"), folder / "hf", format="hf", overwrite=True)

    def run(model, count):
        asked = [
            SimpleNamespace(args=(row["ctx"], f" {end}")) for row in rows[:count] for end in row["endings"]
        ]
        started = time.perf_counter()
        chosen = np.reshape([nats for nats, _ in model.loglikelihood(asked, True)], (count, 4)).argmax(1)
        return count / (time.perf_counter() - started), chosen.tolist()

    print_header("Questions/s", "pocketlm", "`hf`", "Its batch", "Ratio", "Same choices")
    for ours, theirs, count in ((folder / "float", folder / "hf", 1000), (PRETRAINED, PRETRAINED, 12)):
        adapter, peer, rates = PocketLM(ours), HFLM(str(theirs), device="cpu", dtype="float32"), {}
        for peer.batch_size_per_gpu in (4, 16, 64) if count > 100 else (2, 8):
            rates[peer.batch_size_per_gpu] = run(peer, count // 3)[0]
        peer.batch_size_per_gpu = max(rates, key=rates.get)
        run(adapter, 2)
        a, b = interleaved({model: partial(run, model, count) for model in (adapter, peer)}, 3).values()
        speeds = [[rate for rate, _ in side] for side in (a, b)]
        ratio = f"{np.median(speeds[0]) / np.median(speeds[1]):.2f}x"
        cells = (spread(side, ",.2f") for side in speeds)
        print_row(getattr(ours, "name", ours), *cells, peer.batch_size, ratio, a[0][1] == b[0][1])


if __name__ == "__main__":
    run_parts(__doc__, logits, tasks, speed)
