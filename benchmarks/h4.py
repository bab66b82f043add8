"""H4 attention: training rate, decoding, what the tree costs in loss, and the use of a long context."""

import statistics
import time
from functools import partial

import baselines
import numpy as np
import torch
from common import interleaved, print_header, print_row, run_parts, spread
from rates import rate, trainer_of

import pocketlm
from pocketlm.data.documents import read_documents
from pocketlm.nn import Backbone
from pocketlm.nn.devices import thread_count
from pocketlm.runtime.sampling import Sampling
from pocketlm.tasks.base import Examples, TaskObjective, predict
from pocketlm.tasks.catalogue import make_task, task_run
from pocketlm.training.loop import Trainer
from pocketlm.training.machine import Machine, keep_freed_memory, native_bfloat16

CPU, DEEP, TRAINED, NEW_TOKENS = torch.device("cpu"), 2**15, 512, 400
PATTERNS = ("conv,h4", "conv,attention")


def training(_texts, _folder):
    print_header("h4-float, one thread", "pocketlm, tokens/s", "Eager PyTorch", "Ratio")
    keep_freed_memory()  # the peer gains from it too
    for precision in ("float32", "bfloat16") if native_bfloat16(CPU) else ("float32",):
        for optimizer in ("adamw", "muon"):
            trainer = trainer_of({"preset": "h4-float", "precision": precision, "optimizer": optimizer})
            peer, tokens, dtype = baselines.H4(257), torch.randint(257, (2**16,)), getattr(torch, precision)
            assert sum(weight.numel() for weight in peer.parameters()) == trainer.model.parameter_count()
            theirs = (
                partial(baselines.hybrid_stepper(peer, tokens, 8, 128, dtype), 1e-3)
                if optimizer == "muon"
                else baselines.adamw_stepper(peer, tokens, 8, 128, dtype == torch.bfloat16)
            )
            steps = (partial(next, trainer.steps()), theirs)
            with thread_count(1):
                for step in steps * 2:
                    step()
                ours, eager = interleaved({step: partial(rate, step, 1024) for step in steps}, 3).values()
            print_row(
                f"{precision}, {optimizer}",
                spread(ours),
                spread(eager),
                f"{statistics.median(ours) / statistics.median(eager):.2f}x",
            )


def trained(texts, folder, pattern):
    """A model of the first nine tenths of the documents, and the tokens of the rest as one long text."""
    documents, out = read_documents(texts), folder / pattern
    cut = len(documents) * 9 // 10
    if not out.exists():
        (folder / "train.txt").write_text("\n".join(documents[:cut]), encoding="utf-8")
        shape = {"width": 128, "layers": 4, "batch_size": 4, "vocab_size": 2048}
        pocketlm.train(folder / "train.txt", out, steps=1000, mixer=pattern, context=TRAINED, set=shape)
    return out, pocketlm.load(out).tokenizer.encode("\n".join(documents[cut:]))


def losses(model, tokens, context, search, total):
    engine = pocketlm.load(model, context=context, search=search).engine
    return np.array(
        [nats for nats, _ in engine.score([tokens[at : at + context + 1] for at in range(0, total, context)])]
    )


def loss(texts, folder):
    (h4, tokens), (attention, _) = (trained(texts, folder, pattern) for pattern in PATTERNS)
    print_header("Window", "Dense, nats a token", "Tree", "Difference")
    for context in (TRAINED, 4 * TRAINED):
        dense, tree = (losses(h4, tokens, context, search, 2 * DEEP).mean() for search in ("dense", "tree"))
        print_row(f"{context:,}", f"{dense:.4f}", f"{tree:.4f}", f"{tree / dense - 1:+.3%}")
    total = DEEP * min(4, (len(tokens) - 1) // DEEP)
    cases = [
        (h4, TRAINED, None),
        (h4, DEEP, None),
        (h4, DEEP, "dense"),
        (attention, TRAINED, None),
        (attention, DEEP, None),
    ]
    columns = [
        losses(model, tokens, context, search, total).reshape(-1, DEEP) for model, context, search in cases
    ]
    print_header(
        "Positions",
        "h4, windows of 512",
        "h4, one window",
        "The same, dense",
        "attention, windows of 512",
        "attention, one window",
    )
    for start, stop in ((0, 512), (512, 2048), (2048, 8192), (8192, DEEP)):
        print_row(f"{start:,} to {stop:,}", *(f"{column[:, start:stop].mean():.3f}" for column in columns))


def decoder(model, prompt):
    """A function that measures the rate of decoding after the prompt, or after what it has added so far."""
    sequence, sampling, random = list(prompt), Sampling(ignore_eos=True), np.random.default_rng(0)

    def measure():
        nonlocal sequence
        if len(sequence) > 1.1 * len(prompt):
            sequence = list(prompt)
        model.engine.extend(sequence, random.random(1), sampling)
        started = time.perf_counter()
        model.engine.extend(sequence, random.random(NEW_TOKENS), sampling)
        return NEW_TOKENS / (time.perf_counter() - started)

    return measure


def depth(texts, folder):
    (h4, tokens), (attention, _) = (trained(texts, folder, pattern) for pattern in PATTERNS)
    models = {"h4": (h4, None), "h4, dense": (h4, "dense"), "attention": (attention, None)}
    measures = {
        (name, at): decoder(
            pocketlm.load(path, context=DEEP + 4096, search=search, threads=1), tokens[:at].tolist()
        )
        for name, (path, search) in models.items()
        for at in (1024 - NEW_TOKENS // 2, DEEP)
    }
    rates = list(interleaved(measures, 5).values())
    print_header("Tokens/s, one thread", "Depth 1,024", "Depth 32,768")
    for name, near, far in zip(models, rates[::2], rates[1::2], strict=True):
        print_row(name, spread(near), spread(far))


def large(texts, folder):
    """Speed does not depend on what the weights hold, so one step of training will do."""
    models = {}
    for preset in ("h4-24m", "llama-24m"):
        done = pocketlm.train(
            texts,
            folder / preset,
            preset=preset,
            steps=1,
            context=512,
            set={"batch_size": 1, "valid_fraction": 1e-4},
            overwrite=True,
        )
        pocketlm.export(folder / preset, folder / f"{preset}.pocket", overwrite=True)
        models[preset] = done["parameters"]
    print_header("Packed", "Threads", "Weights", "Tokens/s", "Weights a nanosecond")
    for threads in (1, 2):
        measures = {
            name: decoder(pocketlm.load(folder / f"{name}.pocket", threads=threads), [1] * 8)
            for name in models
        }
        for name, rates in interleaved(measures, 7).items():
            print_row(
                name,
                threads,
                f"{models[name]:,}",
                spread(rates),
                f"{statistics.median(rates) * models[name] / 1e9:.0f}",
            )


def induction(_texts, _folder):
    lengths, task = (128, 512, 2048, 8192), make_task("induction", {"curriculum": True})
    print_header("Induction, trained at 128", *(f"{length:,}" for length in lengths))
    for pattern in PATTERNS:
        run = task_run(task, {"mixer": pattern, "steps": 1200})
        torch.manual_seed(0)
        machine = Machine.for_run(run.training, CPU)
        trainer = Trainer(Backbone(run.model), TaskObjective(task, run, CPU), run.training, machine)
        for _ in trainer.steps():
            pass
        tests = (
            Examples(*(part[:100] for part in task.test_examples(np.random.default_rng(1), length)))
            for length in lengths
        )
        print_row(
            pattern,
            *(
                f"{task.scores(test, predict(trainer.model, test, machine), {})['accuracy']:.1%}"
                for test in tests
            ),
        )


if __name__ == "__main__":
    run_parts(__doc__, training, loss, depth, large, induction)
