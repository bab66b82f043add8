"""ChamberTree against SciPy's cKDTree, on one thread: recall of the top 32, and time a query."""

import argparse
import statistics
import time

import numpy as np
from common import interleaved, print_header, print_machine, print_row, spread
from scipy.spatial import cKDTree

import pocketlm
from pocketlm.data.documents import read_documents
from pocketlm.evaluation.diagnostics import recall
from pocketlm.kernels.cpu.sphere import BIAS, KEY
from pocketlm.kernels.geometry import unit
from pocketlm.runtime.h4 import temperatures

K, QUERIES = 32, 1024


def synthetic(kind, count, random):
    """Keys, queries like them, biases and a temperature."""
    noise, groups = random.normal(size=(2, count, 4)), random.integers(200, size=(2, count))
    centres = unit(random.normal(size=(200, 4)))[groups]
    keys, queries = {
        "uniform": noise,
        "clustered": centres + 0.05 * noise,
        "repeated": (centres[0], noise[1]),
    }[kind]
    return unit(keys), unit(queries), np.zeros(count), 1.0


def of_a_model(folder, text, count):
    """The first head of the last H4 layer, over windows of up to 32,768 tokens."""
    model, length = pocketlm.load(folder, context=min(count, 2**15)), min(count, 2**15)
    tokens, columns = model.tokenizer.encode("\n".join(read_documents(text))), []
    name, points = list(model.engine.builder.points.items())[-1]
    for start in range(0, count, length):
        model.engine.score([tokens[start : start + length + 1]])
        columns.append(points[0, :, :length].copy())
    joined = np.concatenate(columns, 1).astype(float)
    logs = model.engine.builder.stored.tensors[f"{name}.log_temperature"]
    return joined[KEY:BIAS].T, joined[:KEY].T, joined[BIAS], float(temperatures(logs)[0])


def microseconds(work):
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) / QUERIES * 1e6


def measure(keys, queries, biases, temperature, repeats):
    """Ours takes each of the last keys just before a query. The peer's trees are built beforehand."""
    peers = [cKDTree(keys, leafsize=size) for size in (16, 32, 64)]
    old, new, random = slice(-QUERIES), slice(-QUERIES, None), np.random.default_rng(0)

    def ours():
        tree = pocketlm.ChamberTree()
        tree.reserve(len(keys))
        tree.insert(keys[old], biases=biases[old])
        asked = queries[random.integers(len(keys), size=QUERIES)]
        return microseconds(
            lambda: tree.search(asked, K, temperature=temperature, keys=keys[new], biases=biases[new])
        )

    def theirs(peer):
        asked = queries[random.integers(len(keys), size=QUERIES)]
        return microseconds(lambda: peer.query(asked, K))

    times = interleaved({"ours": ours} | {p.leafsize: lambda p=p: theirs(p) for p in peers}, repeats)
    tree, asked = pocketlm.ChamberTree(), queries[-128:]
    tree.insert(keys, biases=biases)
    found = tree.search(asked, K, temperature=temperature)
    recalled = np.mean(
        [recall(found.positions[[i]], (temperature * keys @ q + biases)[None]) for i, q in enumerate(asked)]
    )
    own, peer = times.pop("ours"), min(times.values(), key=statistics.median)
    ratio = statistics.median(peer) / statistics.median(own)
    return (
        f"{recalled:.2%}",
        f"{found.scored.mean():.0f}",
        spread(own, ".2f"),
        spread(peer, ".2f"),
        f"{ratio:.1f}x",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", nargs=2, metavar=("FOLDER", "TEXT"), help="an h4 model, and a million tokens"
    )
    parser.add_argument("--kinds", nargs="*", default=["uniform", "clustered", "repeated"])
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print_machine()
    print_header("Keys", "Count", "Recall", "Keys scored", "ChamberTree, µs", "cKDTree, µs", "Ratio")
    cases = {kind: synthetic(kind, 2**20, np.random.default_rng(0)) for kind in arguments.kinds}
    if arguments.model:
        keys, queries, biases, temperature = own = of_a_model(*arguments.model, 2**20)
        cases |= {"a model's": (keys, queries, 0 * biases, temperature), "the same, with its biases": own}
    for kind, whole in cases.items():
        for count in (2**10, 2**12, 2**16, 2**20):
            print_row(
                kind,
                f"{count:,}",
                *measure(*(part[:count] for part in whole[:3]), whole[3], arguments.repeats),
            )


if __name__ == "__main__":
    main()
