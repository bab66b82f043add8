"""Search: quality, speed against sentence-transformers, E8 against FAISS, scale, and other fields.

python benchmarks/search.py squad-dev.json.gz web.jsonl.gz
"""

import ast
import json
import statistics
import subprocess
import sys
import sysconfig
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
from common import interleaved, print_header, print_row, run_parts, run_pocketlm, spread

import pocketlm
from pocketlm.config.retrieval import ENGLISH_MODELS
from pocketlm.data.documents import read_documents
from pocketlm.retrieval.collections import Collection, Question, read_collection
from pocketlm.retrieval.evaluation import indexed, measure
from pocketlm.retrieval.metrics import means, ranking_scores
from pocketlm.retrieval.stages import Reranker, open_stage, unit
from pocketlm.retrieval.vectors import KINDS, centre_of

QUESTIONS, MEASURES = 1000, ("recall_at_1", "recall_at_5", "mrr", "ndcg_at_10")
PIPELINES = {
    "BM25": {"keywords_only": True},
    "Vectors": {"reranker": "none", "set": {"embedder_weight": 1}},
    "Both": {"reranker": "none"},
    "Default": {},
}


def timed(work, *arguments):
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def jsonl(path, texts):
    if not path.exists():
        path.write_text(
            "".join(json.dumps({"id": name, "text": text}) + "\n" for name, text in texts.items())
        )
    return path


def squad(texts, folder):
    collection = read_collection(texts[0], "test")
    passages = {name: passage.text for name, passage in collection.passages.items()}
    pocketlm.index(jsonl(folder / "squad.jsonl", passages), folder / "squad")
    return collection, passages


@cache
def peers():
    from sentence_transformers import CrossEncoder, SentenceTransformer

    return SentenceTransformer(ENGLISH_MODELS["embedder"]), CrossEncoder(ENGLISH_MODELS["reranker"])


def exact_vectors(passages, folder):
    if not (path := folder / "vectors.npy").exists():
        np.save(path, peers()[0].encode(list(passages.values()), batch_size=8))
    return np.load(path)


class Baseline:
    """bm25s and the embedder, standardised and mixed 0.35 : 0.65, then the reranker on the first ten."""

    def __init__(self, passages, vectors):
        import bm25s
        import Stemmer

        self._names, self._texts, self._vectors = list(passages), list(passages.values()), vectors
        self._words = partial(
            bm25s.tokenize, stemmer=Stemmer.Stemmer("en"), return_ids=False, show_progress=False
        )
        self._bm25 = bm25s.BM25()
        self._bm25.index(self._words(self._texts), show_progress=False)

    def search(self, query, batch_size):
        embedder, reranker = peers()
        keywords = self._bm25.get_scores(self._words([query])[0] or [""])
        dense = np.einsum("pi,i->p", self._vectors, embedder.encode(query))
        fused = sum(w * (s - s.mean()) / (s.std() or 1) for w, s in ((0.35, keywords), (0.65, dense)))
        best = np.argsort(-fused)[:10]
        logits = reranker.predict([(query, self._texts[at]) for at in best], batch_size=batch_size)
        return [self._names[at] for at in best[np.argsort(-logits)]]


def quality(texts, folder):
    collection, _ = squad(texts, folder)
    print_header("Pipeline", "R@1", "R@5", "MRR", "nDCG@10", "ms a query")
    for name, options in PIPELINES.items():
        scores = measure(
            pocketlm.Index(folder / "squad", **options), collection.some_questions(2 * QUESTIONS)
        )
        print_row(name, *(f"{scores[key]:.3f}" for key in MEASURES), f"{scores['milliseconds']:.1f}")


def against_the_baseline(texts, folder):
    """They take turns, twenty questions at a time."""
    collection, passages = squad(texts, folder)
    baseline, index = Baseline(passages, exact_vectors(passages, folder)), pocketlm.Index(folder / "squad")
    questions = collection.some_questions(QUESTIONS)

    def batches_of(size):
        return timed(lambda: [baseline.search(question.text, size) for question in questions[:5]])[0]

    trials = interleaved({size: partial(batches_of, size) for size in (1, 2, 4, 10)}, 2)
    size = min(trials, key=lambda size: min(trials[size]))
    sides = {
        "pocketlm": lambda query: [hit["id"] for hit in index.search(query, 10)["hits"]],
        f"sentence-transformers, batches of {size}": lambda query: baseline.search(query, size),
    }
    index.ask(questions[0].text)
    rows = {name: [] for name in sides}
    for start in range(0, len(questions), 20):
        for name, search in sides.items():
            time.sleep(0.05)
            for question in questions[start : start + 20]:
                seconds, found = timed(search, question.text)
                rows[name].append(ranking_scores(found, question.relevant) | {"ms": 1000 * seconds})
    print_header("Pipeline", "R@1", "R@5", "ms a query")
    for name, scores in ((name, means(found)) for name, found in rows.items()):
        print_row(name, f"{scores['recall_at_1']:.3f}", f"{scores['recall_at_5']:.3f}", f"{scores['ms']:.1f}")


def indexing(texts, folder):
    """Ours is the whole of `index`, and reads every token. The peer only embeds, and only the first 256."""
    passages = dict(list(squad(texts, folder)[1].items())[::8])
    ours = partial(pocketlm.index, jsonl(folder / "some.jsonl", passages), folder / "some", overwrite=True)
    works = {"pocketlm": ours} | {
        f"sentence-transformers, batches of {size}": partial(
            peers()[0].encode, list(passages.values()), batch_size=size
        )
        for size in (4, 16)
    }
    print_header("Indexing", "Paragraphs/s")
    for name, runs in interleaved({name: partial(timed, work) for name, work in works.items()}, 3).items():
        print_row(name, spread([len(passages) / seconds for seconds, _ in runs]))


def published(texts, folder):
    """The right passage and four random ones."""
    collection, passages = squad(texts, folder)
    reranker, random, wins = (
        open_stage(Reranker, ENGLISH_MODELS["reranker"], None),
        np.random.default_rng(0),
        [],
    )
    for question in collection.some_questions(QUESTIONS // 2):
        others = random.choice([name for name in passages if name not in question.relevant], 4, replace=False)
        logits = reranker.logits(question.text, [passages[name] for name in (*others, *question.relevant)])
        wins.append(logits.argmax() == 4)
    print(f"\nThe right passage against four random ones: {np.mean(wins):.1%} of {len(wins)}")


def answers(texts, folder):
    collection, _ = squad(texts, folder)
    questions = collection.some_questions(300)
    scores = measure(pocketlm.Index(folder / "squad"), questions, answers=True)
    print_header("Exact match", "F1", "Answered", "ms", "Answered with its article left out")
    kept = dict(list(collection.passages.items())[:300])
    later = set(list(collection.passages)[500:])
    with indexed(Collection(kept), {}) as index:
        replies = [index.ask(q.text)["answer"] is not None for q in questions if q.relevant.keys() <= later]
    figures = (f"{scores[key]:.3f}" for key in ("exact_match", "f1", "answered"))
    print_row(*figures, f"{scores['ask_milliseconds']:.0f}", f"{np.mean(replies):.3f}")


def codes(texts, folder):
    import faiss

    collection, passages = squad(texts, folder)
    vectors = exact_vectors(passages, folder)
    queries = peers()[0].encode([question.text for question in collection.some_questions(QUESTIONS)])
    truth = np.argsort(-queries @ vectors.T)[:, :10]

    def recall(found):
        return f"{np.mean([len(set(a) & set(b)) for a, b in zip(truth, found, strict=True)]) / 10:.3f}"

    print_header("Code", "Bytes", "Recall@10", "ms a query at 100,000")
    many = unit(np.tile(vectors, (49, 1))[:100_000])
    for name, kind in KINDS.items():
        coded = kind(centre_of(vectors[:256]))  # as an index does: from its first commit
        coded.load(table := coded.encode(vectors), 2)
        found = [np.argsort(-coded.cosines(query))[:10] for query in queries]
        coded.load(np.tile(table, (49, 1))[:100_000], 2)
        seconds = [timed(coded.cosines, query)[0] for query in queries[:20]]
        print_row(name, coded.code_bytes, recall(found), f"{1000 * statistics.median(seconds):.1f}")
    for name in ("SQ4", "PQ192x8np", "RaBitQ4"):  # fitted to the very vectors that they code
        index = faiss.index_factory(vectors.shape[1], name, faiss.METRIC_INNER_PRODUCT)
        index.train(vectors)
        index.add(vectors)
        found = index.search(queries, 10)[1]
        index.add(many[len(vectors) :])
        seconds = [timed(index.search, query[None], 10)[0] for query in queries[:20]]
        print_row(f"FAISS {name}", index.code_size, recall(found), f"{1000 * statistics.median(seconds):.1f}")


_MEASURED = """
import json, resource, sys, time, pocketlm
index, seconds = pocketlm.Index(sys.argv[1], reranker="none"), []
for query in json.load(sys.stdin):
    started = time.perf_counter()
    index.search(query, 10)
    seconds.append(time.perf_counter() - started)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps([len(index), 1000 * sum(seconds[1:]) / len(seconds[1:]), int(peak) / 1000]))
"""


def scale(texts, folder):
    """100,000 chunks, made of copies of SQuAD: a copy reuses its vector, so it builds quickly.

    Words are as common as in any text of this size, and every vector is scanned, so the timing holds.
    """
    collection, passages = squad(texts, folder)
    pocketlm.index(folder / "squad.jsonl", folder / "large")
    copies = {f"{name} {copy}": text for copy in range(47) for name, text in passages.items()}
    built = pocketlm.index(jsonl(folder / "large.jsonl", copies), folder / "large")
    queries = [question.text for question in collection.some_questions(300)]
    command = [sys.executable, "-c", _MEASURED, folder / "large"]
    chunks, milliseconds, peak = json.loads(
        subprocess.check_output(command, input=json.dumps(queries), text=True)
    )
    print_header("Chunks", "First stage, ms", "Peak MB", "Seconds to add the copies")
    print_row(f"{chunks:,}", f"{milliseconds:.1f}", f"{peak:.0f}", f"{built['seconds']:.0f}")
    print_header("From the shell", "Seconds")
    for command, name in (("search", "squad"), ("search", "large"), ("ask", "squad")):
        runs = [run_pocketlm(command, folder / name, query)["wall_seconds"] for query in queries[:7]]
        print_row(f"{command} in {name}", spread(runs, ".2f"))


def _collection(pairs):
    collection = Collection()
    collection.questions = [Question(query, {collection.add_passage(text): 1}, []) for query, text in pairs]
    return collection


def _functions():
    """A docstring's first line, and the function without its docstring."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and len(node.body) > 2 and (doc := ast.get_docstring(node)):
                del node.body[0]
                yield doc.partition("\n")[0], ast.unparse(node)[:1000]


def fields(texts, _folder):
    """Text that nothing was tuned on."""
    pages = (page.partition("\n") for page in read_documents(texts[1]))
    openings = [(first[:200], rest[:1000]) for first, _, rest in pages if len(rest) > 300 and len(first) > 20]
    print_header("R@1 and nDCG@10, 1,000 passages", *PIPELINES)
    for name, pairs in {
        "Web pages, by their first line": openings,
        "Python, by docstring": _functions(),
    }.items():
        collection = _collection(list(pairs)[:1000])
        with indexed(collection, {}) as index:
            rows = [
                measure(pocketlm.Index(index.path, **options), collection.some_questions(300))
                for options in PIPELINES.values()
            ]
        print_row(name, *(f"{row['recall_at_1']:.3f}, {row['ndcg_at_10']:.3f}" for row in rows))


if __name__ == "__main__":
    run_parts(__doc__, quality, against_the_baseline, indexing, published, answers, codes, scale, fields)
