"""Our own encoders beside BM25, under the published protocol and against the whole corpus.

python studies/encoders.py squad-dev.json.gz squad-train.json.gz squad-train-pairs.jsonl.gz
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import pocketlm
from pocketlm.config.retrieval import ENGLISH_MODELS
from pocketlm.lab.verdicts import paired_difference
from pocketlm.retrieval.collections import read_collection
from pocketlm.retrieval.evaluation import indexed
from pocketlm.retrieval.stages import Embedder, Reranker, open_stage

ARMS = {
    "32 spheres, temperature 0.1": {},
    "8 spheres": {"spheres": 8},
    "1 sphere, as published": {"spheres": 1},
    "Temperature 0.05": {"temperature": 0.05},
    "Temperature 0.2": {"temperature": 0.2},
    "Ternary": {"ternary": True},
}
SEEDS, STEPS, QUESTIONS, BATCH, CHAINED = 3, 200, 2048, 32, 400
PUBLISHED = "The right one and four at random"


def recalls(scores, right):
    """R@1 and R@5 within batches of 32, then over all passages. A tie counts against."""

    def ranks(among, own):
        return (among >= own[:, None]).sum(1) - 1

    own, batches = scores[np.arange(len(right)), right], np.arange(len(right)).reshape(-1, BATCH)
    within = np.concatenate([ranks(scores[rows][:, np.unique(right[rows])], own[rows]) for rows in batches])
    return [float((found < k).mean()) for found in (within, ranks(scores, own)) for k in (1, 5)]


def keyword_scores(collection, questions, rows):
    scores = np.zeros((len(questions), len(rows)))
    with indexed(collection, {"embedder": "none", "reranker": "none"}) as index:
        for line, question in zip(scores, questions, strict=True):
            for hit in index.search(question.text, 300)["hits"]:
                line[rows[hit["id"]]] = hit["score"]
    return scores


def our_reranker(train, folder):
    passages = read_collection(train, "train").passages.values()
    (folder / "text.jsonl").write_text("\n".join(json.dumps({"text": p.text}) for p in passages))
    shape = {"width": 128, "layers": 2, "vocab_size": 4096}
    pocketlm.train(folder / "text.jsonl", folder / "language", steps=200, context=256, set=shape)
    return pocketlm.train_stage("reranker", train, folder / "reranker", init=folder / "language", steps=2000)[
        "out"
    ]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([f"{cell:.3f}" if isinstance(cell, float) else cell for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def study(test, train, folder):
    collection = read_collection(test, "test")
    questions, texts = collection.some_questions(QUESTIONS), [p.text for p in collection.passages.values()]
    rows = {name: row for row, name in enumerate(collection.passages)}
    right = np.array([rows[min(question.relevant)] for question in questions])
    firsts, found = {"BM25": keyword_scores(collection, questions, rows)}, {name: {} for name in ARMS}
    for seed in range(SEEDS):
        for name, options in ARMS.items():
            out = folder / f"{name} {seed}"
            pocketlm.train_stage("embedder", train, out, steps=STEPS, seed=seed, **options)
            embed = open_stage(Embedder, str(out), None).embed
            scores = embed([question.text for question in questions]) @ embed(texts).T
            firsts.setdefault("Our embedder", scores)
            found[name][seed] = recalls(scores, right)
            print(name, seed, found[name][seed], flush=True)
    whole = [{seed: row[3] for seed, row in runs.items()} for runs in found.values()]
    verdicts = ["", *(paired_difference(whole[0], arm, len(whole) - 1, False).verdict for arm in whole[1:])]
    lines = [
        [name, *np.mean(list(runs.values()), 0).tolist(), verdict]
        for (name, runs), verdict in zip(found.items(), verdicts, strict=True)
    ]
    header = ["Embedder", "R@1 in 32", "R@5 in 32", "R@1 in all", "R@5 in all", "That against the first"]
    chains = {name: [name, float((s.argmax(1) == right)[:CHAINED].mean())] for name, s in firsts.items()}
    firsts[PUBLISHED] = drawn = np.random.default_rng(0).random(firsts["BM25"].shape)
    drawn[np.arange(len(right)), right] = 2
    chains[PUBLISHED] = [PUBLISHED, ""]
    for model in (our_reranker(train, folder), ENGLISH_MODELS["reranker"]):
        logits = open_stage(Reranker, model, None).logits
        for name, scores in firsts.items():
            tops = np.argsort(-scores[:CHAINED])[:, :5]
            wins = [
                wanted in top and top[logits(question.text, [texts[at] for at in top]).argmax()] == wanted
                for question, top, wanted in zip(questions, tops, right, strict=False)
            ]
            chains[name].append(float(np.mean(wins)))
    return (
        f"# Our own encoders\n\nMeans of {SEEDS} seeds, after {STEPS} steps, on {QUESTIONS:,} questions.\n\n"
        + table(header, [*lines, ["BM25", *recalls(firsts["BM25"], right), ""]])
        + f"\nR@1 when the first five are reranked; one seed, {CHAINED} questions.\n\n"
        + table(["First stage", "Alone", "Our reranker", "MiniLM"], chains.values())
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=Path)
    parser.add_argument("train", type=Path, nargs="+")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        report = study(arguments.test, arguments.train, Path(temporary))
    (Path(__file__).parent / "results" / "encoders.md").write_text(report)
    print(report)
