"""Every command and its Python twin, each in a new process, on a small input and on a large one.

python benchmarks/commands.py web.jsonl.gz ETTh1.csv.gz squad-dev.json.gz
"""

import gzip
import json
import shutil
import subprocess
import sys
import time

from common import pocketlm_command, print_header, print_row, run_parts

import pocketlm
from pocketlm.data.documents import read_documents

REPEATS = 2
# Characters of text, rows of CSV, the model's width, and the count of whatever else a command takes.
SIZES = {"small": (100_000, 2_000, 64, 1), "large": (10_000_000, 170_000, 256, 10)}


def inputs(texts, folder, characters, rows, width, scale):
    folder.mkdir()
    pages = read_documents(texts[0])
    pages += [page.swapcase() for page in pages]
    for name, limit in (("notes", characters), ("documents", characters // 5)):
        (folder / name).mkdir()
        for number, page in enumerate(pages):
            if (limit := limit - len(page)) > 0:
                (folder / name / f"{number}.txt").write_text(page, encoding="utf-8")
    header, *lines = gzip.decompress(texts[1].read_bytes()).decode().splitlines()
    readings = (f"{at},{lines[at % len(lines)].partition(',')[2]}" for at in range(rows))
    (folder / "series.csv").write_text("\n".join([header, *readings]))
    articles = json.loads(gzip.decompress(texts[2].read_bytes()))["data"][: 2 * scale]
    (folder / "squad.json").write_text(json.dumps({"data": articles}))
    shape = {"width": width, "layers": 3, "vocab_size": 2048}
    pocketlm.train(folder / "documents", folder / "model", steps=5, ternary=True, set=shape)
    pocketlm.index(folder / "documents", folder / "index")
    options = {"mixer": ["attention", "conv"], "seeds": 2 * scale, "steps": 2}
    pocketlm.compare(folder / "documents", folder / "lab", **options)


def calls(scale):
    """Arguments and options. Training is kept short, so that all else shows."""
    return {
        "train, 1 s": (["notes"], {"out": "out", "time": 1}),
        "eval": (["model", "documents"], {}),
        "generate": (["model"], {"max_tokens": 256 * scale, "ignore_eos": True}),
        "inspect": (["model"], {}),
        **{
            f"export, {kind}": (["model"], {"out": "out", "format": kind})
            for kind in ("packed", "gguf", "hf")
        },
        "task, 1 s": (["forecast"], {"data": "series.csv", "time": 1, "plot": "out/plot.png"}),
        "compare, 4 runs of 0.25 s": (
            ["notes"],
            {"out": "out", "mixer": ["attention", "conv"], "seeds": 2, "time": 0.25},
        ),
        "sweep, 1 trial of 0.1 s": (["notes"], {"out": "out", "trials": 1, "time": 0.1}),
        "report": (["lab"], {}),
        "index": (["documents"], {"out": "out"}),
        "index, keywords only": (["notes"], {"out": "out", "keywords_only": True}),
        "index, nothing changed": (["documents"], {"out": "index"}),
        "search": (["index", "how to keep a garden healthy"], {}),
        "ask": (["index", "When does the school open?"], {}),
        "eval-search": (["squad.json"], {"questions": 10 * scale}),
        "train-stage, 1 s": (["embedder", "squad.json"], {"out": "out", "time": 1}),
        "bench": ([], {"mixer": ["dplr"], "length": [256 * scale], "repeats": 1}),
        "doctor": ([], {}),
    }


def both_ways(name, arguments, options):
    flags = []
    for key, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            flags += [f"--{key.replace('_', '-')}", value][: 1 if value is True else 2]
    code = f"import pocketlm; pocketlm.{name.replace('-', '_')}(*{arguments}, **{options})"
    return pocketlm_command(name, *arguments, *flags), [sys.executable, "-c", code]


def seconds(command, folder):
    shutil.rmtree(folder / "out") if (folder / "out").is_dir() else (folder / "out").unlink(missing_ok=True)
    started = time.perf_counter()
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return time.perf_counter() - started


def commands(texts, folder):
    for size, numbers in SIZES.items():
        if not (folder / size).exists():
            inputs(texts, folder / size, *numbers)
    print_header("Seconds", "Small", "From Python", "Large", "From Python")
    for label in calls(1):
        cells = []
        for size, numbers in SIZES.items():
            ways = both_ways(label.partition(",")[0], *calls(numbers[-1])[label])
            rounds = [[seconds(way, folder / size) for way in ways] for _ in range(REPEATS)]
            cells += [f"{min(times):.2f}" for times in zip(*rounds, strict=True)]
        print_row(label, *cells)


if __name__ == "__main__":
    run_parts(__doc__, commands)
