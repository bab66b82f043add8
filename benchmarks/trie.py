"""Shared prefixes and the corpus trie: what merging saves, and what building a trie costs."""

import itertools
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from common import interleaved, print_header, print_row, run_parts, run_pocketlm, spread

import pocketlm
from pocketlm.data.documents import read_documents
from pocketlm.data.trie import build_trie


def characters(texts):
    return np.frombuffer("".join(read_documents(texts)).encode(), np.uint8).astype(np.int32)


def built(texts, size):
    stream = characters(texts)[:size]
    started = time.perf_counter()
    trie = build_trie(stream, 16)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        f"{len(stream):,}",
        f"{trie.positions:,}",
        f"{trie.radix_nodes:,}",
        f"{seconds:.2f}",
        f"{peak / 1000:,.0f}",
    )


def build(texts, _folder):
    """The first text alone, then ten times as much from all of them, each in a process of its own."""
    print_header("Bytes", "Positions", "Radix nodes", "Seconds", "Peak MB")
    size = len(characters(texts[:1]))
    for multiple in (1, 10):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print_row(*pool.submit(built, texts[: 1 if multiple == 1 else None], multiple * size).result())


def trainer_on(objective_of, settings):
    import torch

    from pocketlm.config.overrides import build_run, with_preset
    from pocketlm.nn import Backbone
    from pocketlm.training.loop import Trainer
    from pocketlm.training.machine import Machine, keep_freed_memory

    keep_freed_memory()
    run, cpu = build_run(with_preset(settings | {"steps": 10**9})), torch.device("cpu")
    trainer = Trainer(
        Backbone(run.model), objective_of(run, cpu), run.training, Machine.for_run(run.training, cpu)
    )
    trainer.rehearse()
    return trainer, trainer.steps()


def rate_of(trainer, steps, count):
    position = trainer.position
    tokens, seconds = position.tokens, position.seconds
    for _ in range(count):
        next(steps)
    return (position.tokens - tokens) / (position.seconds - seconds)


def one_pass(texts, _folder):
    """Every unit of the trie once. After each, batches of windows take a turn, in the best of three sizes."""
    from pocketlm.training.next_token import NextToken
    from pocketlm.training.subtrees import Subtrees, units

    print_header(
        "Depth", "Trie, seconds", "Stride-1 windows, seconds", "Ratio", "Saving in positions", "Share of it"
    )
    stream = characters(texts[:1])
    stream = stream[: int(0.95 * len(stream))]
    for depth in (8, 16):
        trie, settings = build_trie(stream, depth), {"preset": "agpt", "context": depth}
        ours, steps = trainer_on(partial(Subtrees, trie), settings | {"schedule": "subtrees"})
        peers = [
            trainer_on(partial(NextToken, stream, 256), settings | {"batch_size": n // depth})
            for n in (4096, 8192, 12288)
        ]
        for _ in units(trie, 1):
            next(steps)
            for peer in peers:
                rate_of(*peer, 3)
        assert ours.position.tokens == trie.events
        windows = trie.events / max(peer.summary()["tokens_per_second"] for peer, _ in peers)
        ratio, saving = windows / ours.position.seconds, trie.events / trie.positions
        print_row(
            depth,
            f"{ours.position.seconds:.1f}",
            f"{windows:.1f}",
            f"{ratio:.2f}x",
            f"{saving:.2f}x",
            f"{ratio / saving:.0%}",
        )


def records(_texts, _folder):
    """Batches of 16 records of 450 + 30 tokens, against the same objective with merging taken out."""
    from pocketlm.kernels.merging import padded_matrix, side_by_side
    from pocketlm.training.completions import Completions

    class Unmerged(Completions):
        def _laid_out(self, inputs):
            return side_by_side(padded_matrix(inputs), self._device)

    print_header("Mixers", "Prompt", "Tokens/s", "Unmerged", "Ratio")
    random, default = np.random.default_rng(0), "conv,conv,attention"
    for mixer, shared in (
        (default, 1),
        (default, 450),
        *((name, 450) for name in ("attention", "h4", "dplr", "delta")),
    ):
        tokens = random.integers(1024, size=(64, 480))
        tokens[:, :shared] = tokens[0, :shared]
        settings = {
            "mixer": mixer,
            "width": 128,
            "layers": 3,
            "vocab_size": 1024,
            "context": 480,
            "batch_size": 16,
        }
        sides = [
            trainer_on(partial(kind, [(row, 30) for row in tokens]), settings)
            for kind in (Completions, Unmerged)
        ]
        measures = {index: partial(rate_of, *side, 4) for index, side in enumerate(sides)}
        ours, plain = interleaved(measures, 15 if shared == 1 else 5).values()
        ratio = statistics.median(ours) / statistics.median(plain)
        print_row(
            mixer, "shared" if shared > 1 else "different", spread(ours), spread(plain), f"{ratio:.2f}x"
        )


def choices(texts, folder):
    print_header("Mixers", "Context", "Together, ms", "Each alone, ms", "Ratio")
    text = "".join(read_documents(texts[:1]))
    endings = [text[at : at + 20] for at in (1000, 2000, 3000, 4000)]

    def milliseconds(work):
        started = time.perf_counter()
        for _ in range(10):
            work()
        return (time.perf_counter() - started) * 100

    for mixer, length in itertools.product(("conv,conv,attention", "delta"), (450, 2000)):
        shape = {"width": 128, "layers": 3, "valid_fraction": 0.001}
        pocketlm.train(
            texts[0],
            folder / "chooser",
            steps=20,
            mixer=mixer,
            context=length + 32,
            tokenizer="byte",
            set=shape,
            overwrite=True,
        )
        score = partial(pocketlm.load(folder / "chooser").score_continuations, text[:length])
        score(endings)
        works = (partial(score, endings), lambda score=score: [score([ending]) for ending in endings])
        together, alone = interleaved({work: partial(milliseconds, work) for work in works}, 7).values()
        print_row(
            mixer,
            length,
            spread(together, ".1f"),
            spread(alone, ".1f"),
            f"{statistics.median(alone) / statistics.median(together):.2f}x",
        )


def agpt(texts, folder):
    print_header("Seconds", "Rolling", "Fixed window")
    for seconds in (20, 150):
        result = run_pocketlm(
            "train",
            texts[0],
            "--preset",
            "agpt",
            "--time",
            seconds,
            "--set",
            "keep_best=false",
            "--out",
            folder / "agpt",
            "--overwrite",
        )
        print_row(
            f"{result['train_seconds']:.0f}",
            f"{result['byte_perplexity']:.2f}",
            f"{result['fixed_window_byte_perplexity']:.2f}",
        )


if __name__ == "__main__":
    run_parts(__doc__, build, one_pass, records, choices, agpt)
