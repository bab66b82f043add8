"""Quality for the time, with default settings, against plain PyTorch baselines.

python benchmarks/training.py tinyshakespeare.txt --other tinystories.jsonl.gz web.jsonl.gz

T0 is the time in the steps of nanoGPT's CPU recipe on the first text. Each text is cut at 90%, and the
trainers never see the rest.
"""

import argparse
import json
import tempfile
from pathlib import Path

import baselines
from common import print_header, print_machine, print_row, run_pocketlm

from pocketlm.data.documents import read_documents

BUDGETS = {"T0/30": (1 / 30, 1.88), "T0/3": (1 / 3, 1.535), "2 T0": (2, 1.4697)}


class Corpus:
    def __init__(self, path, work):
        documents = read_documents(path)
        whole = documents if len(documents) > 1 else documents[0]
        sides = whole[: len(whole) * 9 // 10], whole[len(whole) * 9 // 10 :]
        self.train, self.test = sides if len(documents) > 1 else ([side] for side in sides)
        self.name, self.work = path.name, work / path.name
        self.work.mkdir()
        for name, side in (("train", self.train), ("test", self.test)):
            (self.work / f"{name}.jsonl").write_text(
                "".join(json.dumps({"text": text}) + "\n" for text in side)
            )

    def pocketlm(self, *options):
        """The result of `train`, with the test loss in nats per byte and the model's shape."""
        model = self.work / "model"
        result = run_pocketlm("train", self.work / "train.jsonl", "--out", model, "--overwrite", *options)
        loss = run_pocketlm("eval", model, self.work / "test.jsonl")["nats_per_byte"]
        return result | {"test": loss, "config": run_pocketlm("inspect", model)["config"]}

    def baseline(self, model, vocabulary, context):
        return baselines.rolling_nats_per_byte(model, vocabulary, self.test, context)


def shape(result):
    return (
        "{layers} x {width}, vocabulary {vocab_size}".format(**result["config"])
        + f", {result['epochs']:.1f} epochs"
    )


def report_budgets(corpus, t0, seed):
    print_header("Budget", "Seconds", "Nats per byte", "Target", "Wall seconds beyond it", "Model")
    for name, (share, target) in BUDGETS.items():
        result = corpus.pocketlm("--time", t0 * share, "--seed", seed)
        beyond = result["wall_seconds"] - t0 * share
        print_row(name, f"{t0 * share:.1f}", f"{result['test']:.4f}", target, f"{beyond:.1f}", shape(result))


def report_others(corpora, t0, seed):
    print_header(
        "Nats per byte", "pocketlm in T0/3", "Prototype in T0", "Wall seconds beyond the budget", "Model"
    )
    for corpus in corpora:
        result = corpus.pocketlm("--time", t0 / 3, "--seed", seed)
        theirs = corpus.baseline(*baselines.train_prototype("\n".join(corpus.train), t0))
        beyond = result["wall_seconds"] - t0 / 3
        print_row(corpus.name, f"{result['test']:.4f}", f"{theirs:.4f}", f"{beyond:.1f}", shape(result))


def report_ternary(corpus, steps, seed):
    floats = corpus.pocketlm("--steps", steps, "--seed", seed)
    width = f"width={2 * floats['config']['width']}"
    trits = corpus.pocketlm("--steps", steps, "--seed", seed, "--ternary", "--set", width)
    print_header(f"{steps} steps", "Nats per byte", "Against float", "Seconds", "Model")
    for name, result in (("float", floats), ("ternary", trits)):
        change = f"{result['test'] / floats['test'] - 1:+.1%}"
        print_row(name, f"{result['test']:.4f}", change, f"{result['train_seconds']:.0f}", shape(result))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--other", type=Path, nargs="*", default=[])
    parser.add_argument("--ternary-steps", type=int, default=700)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as work:
        corpus, *others = (Corpus(path, Path(work)) for path in (arguments.text, *arguments.other))
        corpus.pocketlm("--steps", 2)  # warms the kernel cache
        *trained, t0 = baselines.train_nanogpt("\n".join(corpus.train))
        print(f"T0 = {t0:.1f} s, in which nanoGPT reaches {corpus.baseline(*trained):.4f} nats per byte.")
        report_budgets(corpus, t0, arguments.seed)
        report_others(others, t0, arguments.seed)
        report_ternary(corpus, arguments.ternary_steps, arguments.seed)


if __name__ == "__main__":
    main()
