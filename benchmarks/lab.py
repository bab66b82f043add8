"""The lab against its own claims: error rates, the floor, overhead, what a sweep finds, and report time."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
from common import print_header, print_row, run_parts, run_pocketlm

import pocketlm
from pocketlm.data.documents import read_documents
from pocketlm.data.tokenizer_kinds import ByteTokenizer
from pocketlm.evaluation.kneser_ney import KneserNey
from pocketlm.evaluation.rolling import RollingText
from pocketlm.lab.record import Experiment
from pocketlm.lab.verdicts import paired_difference

POOR_START = {"optimizer": "adamw", "learning_rate": 3e-4, "dropout": 0.1}


def verdicts(_texts, _folder, repeats=20_000):
    random = np.random.default_rng(0)
    print_header("Arms", "Seeds", "Equal arms called different", "A gap of 3 deviations found")
    for arms, seeds in ((2, 3), (2, 5), (3, 5), (4, 5), (10, 5), (10, 7)):
        alarms = found = 0
        for noise in random.normal(size=(repeats, arms, seeds)):
            first, *others = (dict(enumerate(row)) for row in noise.tolist())
            alarms += any(
                paired_difference(first, arm, arms - 1, True).verdict != "inconclusive" for arm in others
            )
            ahead = {seed: value - 3 for seed, value in others[0].items()}
            found += paired_difference(first, ahead, arms - 1, True).verdict == "better"
        print_row(arms, seeds, f"{alarms / repeats:.1%}", f"{found / repeats:.1%}")


def floor(texts, _folder):
    text, tokenizer = "".join(read_documents(texts[0])), ByteTokenizer()
    print_header("Byte perplexity", "Order 5", "Order 6", "Order 7")
    for share, context in ((0.95, len(text)), (0.95, 16), (0.9, len(text))):
        cut = int(share * len(text))
        tail = RollingText([text[cut:]], tokenizer, context)
        scores = (tail.likelihood(KneserNey([text[:cut]], tokenizer, order)).summary() for order in (5, 6, 7))
        label = f"Last {1 - share:.0%}, " + ("windows of 16" if context == 16 else "whole")
        print_row(label, *(f"{score['byte_perplexity']:.3f}" for score in scores))


def overhead(texts, folder):
    print_header("Text", "Runs", "Training seconds", "Whole process", "Overhead")
    for text in texts:
        out = folder / f"overhead-{text.name}"
        result = run_pocketlm(
            "compare", text, "--mixer", "attention", "--mixer", "dplr", "--seeds", 3, "--out", out
        )
        runs = Experiment(out).runs()
        trained, wall = sum(run["result"]["train_seconds"] for run in runs), result["wall_seconds"]
        print_row(text.name, len(runs), f"{trained:.1f}", f"{wall:.1f}", f"{wall / trained - 1:.1%}")


def sweep(texts, folder, seconds=3):
    """The sweep gets the first 90% of a text. Its winner then meets the defaults on the rest."""
    print_header(
        "Text",
        "Poor start",
        "Winner",
        "Defaults",
        "Winner against defaults",
        "Kept",
        "Minutes",
        "Winner's changes",
    )
    for path in texts:
        text, out = "\n".join(read_documents(path)), folder / f"sweep-{path.name}"
        cut, head, tail = int(0.9 * len(text)), folder / "head.txt", folder / "tail.txt"
        head.write_text(text[:cut], encoding="utf-8")
        tail.write_text(text[cut:][:200_000], encoding="utf-8")
        start = [f"--set={key}={value}" for key, value in POOR_START.items()]
        found = run_pocketlm("sweep", head, "--out", out, "--time", seconds, *start)
        winner = tomllib.loads(Path(found["config"]).read_text())
        arms = {"defaults": {}, "winner": {key: value for key, value in winner.items() if key != "time"}}
        defaults, best = pocketlm.compare(head, out / "check", valid=tail, arms=arms, time=seconds, seeds=3)[
            "arms"
        ]
        poor = pocketlm.train(head, out / "poor", valid=tail, time=seconds, set=POOR_START, overwrite=True)
        kept = [trial for trial in found["progression"] if trial["decision"] == "keep"]
        print_row(
            path.name,
            *(f"{value:.3f}" for value in (poor["bits_per_byte"], best["mean"], defaults["mean"])),
            f"{best['mean'] / defaults['mean'] - 1:+.1%} ({best['verdict']})",
            len(kept),
            f"{found['wall_seconds'] / 60:.1f}",
            kept[-1]["changes"] if kept else "",
        )


def report(texts, folder):
    """Real runs of a few steps each, copied into as many experiments as it takes."""
    print_header("Experiments", "Runs", "Seconds")
    tiny = {
        "width": 32,
        "layers": 1,
        "context": 32,
        "batch_size": 2,
        "tokenizer": "byte",
        "valid_fraction": 0.001,
    }
    for arms, seeds, copies in ((100, 10, 1), (2, 5, 100)):
        root, rates = folder / f"report-{copies}", np.geomspace(1e-3, 0.1, arms).round(6).tolist()
        pocketlm.compare(texts[0], root / "0", vary={"learning_rate": rates}, seeds=seeds, steps=10, set=tiny)
        for copy in range(1, copies):
            shutil.copytree(root / "0", root / str(copy), dirs_exist_ok=True)
        result = run_pocketlm("report", root)
        print_row(result["experiments"], result["runs"], f"{result['wall_seconds']:.1f}")


if __name__ == "__main__":
    run_parts(__doc__, verdicts, floor, overhead, sweep, report)
