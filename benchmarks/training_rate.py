"""Training rate against the same model in eager PyTorch and under torch.compile, which needs a C++ compiler.

python benchmarks/training_rate.py
"""

import argparse
import statistics
import time
from functools import partial

import baselines
import numpy as np
import torch
from common import interleaved, print_header, print_machine, print_row, spread

from pocketlm.config.overrides import build_run
from pocketlm.nn import Backbone
from pocketlm.training.loop import Trainer
from pocketlm.training.machine import Machine, keep_freed_memory, native_bfloat16
from pocketlm.training.next_token import NextToken

CPU = torch.device("cpu")
SHAPES = [
    {"width": 64, "layers": 2, "mixer": ["conv", "attention"], "context": 128, "vocab_size": 512},
    {"width": 128, "layers": 3, "mixer": ["conv", "conv", "attention"], "context": 256, "vocab_size": 1024},
    {"width": 256, "layers": 6, "mixer": ["conv", "conv", "attention"], "context": 512, "vocab_size": 4096},
]
BATCH = 8


def rate(step, tokens):
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < 1:
        step()
        steps += 1
    return steps * tokens / elapsed


def steppers(shape, precision):
    run = build_run(shape | {"batch_size": BATCH, "steps": 10**9, "precision": precision})
    config, stream = run.model, np.random.default_rng(0).integers(1, run.model.vocab_size, 2**18)
    trainer = Trainer(
        Backbone(config), NextToken(stream, 0, run, CPU), run.training, Machine.for_run(run.training, CPU)
    )
    steps = {"pocketlm": partial(next, trainer.steps())}
    for name in ("eager", "compiled"):
        model = baselines.Hybrid(
            config.vocab_size, config.width, config.layer_mixers, config.settings_of("attention").heads
        )
        assert sum(weight.numel() for weight in model.parameters()) == trainer.model.parameter_count()
        options = (BATCH, config.context, getattr(torch, precision), name == "compiled")
        steps[name] = partial(baselines.hybrid_stepper(model, torch.from_numpy(stream), *options), 1e-3)
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    keep_freed_memory()  # the peers gain from it too
    print_machine()
    print_header(
        "Model", "Products in", "pocketlm, tokens/s", "Eager", "Compiled", "Against eager", "Against compiled"
    )
    for shape in SHAPES:
        for precision in ("float32", "bfloat16") if native_bfloat16(CPU) else ("float32",):
            torch.compiler.reset()
            steps = steppers(shape, precision)
            for step in [*steps.values()] * 2:
                step()
            rates = interleaved(
                {name: partial(rate, step, BATCH * shape["context"]) for name, step in steps.items()}, repeats
            )
            ours, *peers = map(statistics.median, rates.values())
            name = "{layers} x {width}, context {context}".format(**shape)
            print_row(
                name, precision, *map(spread, rates.values()), *(f"{ours / peer:.2f}x" for peer in peers)
            )


if __name__ == "__main__":
    main()
