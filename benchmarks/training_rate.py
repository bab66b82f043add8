"""Training rate against the same model in eager PyTorch and under torch.compile, which needs a C++ compiler.

python benchmarks/training_rate.py
"""

import argparse
import statistics
from functools import partial

import baselines
import torch
from common import interleaved, print_header, print_machine, print_row, spread
from rates import rate, trainer_of

from pocketlm.training.machine import keep_freed_memory, native_bfloat16

CPU = torch.device("cpu")
SHAPES = [
    {"width": 64, "layers": 2, "mixer": ["conv", "attention"], "context": 128, "vocab_size": 512},
    {"width": 128, "layers": 3, "mixer": ["conv", "conv", "attention"], "context": 256, "vocab_size": 1024},
    {"width": 256, "layers": 6, "mixer": ["conv", "conv", "attention"], "context": 512, "vocab_size": 4096},
]
BATCH = 8


def steppers(shape, precision):
    trainer = trainer_of(shape | {"batch_size": BATCH, "precision": precision})
    config, stream = trainer.model.config, torch.randint(shape["vocab_size"], (2**16,))
    steps = {"pocketlm": partial(next, trainer.steps())}
    for name in ("eager", "compiled"):
        model = baselines.Hybrid(
            config.vocab_size, config.width, config.layer_mixers, config.settings_of("attention").heads
        )
        assert sum(weight.numel() for weight in model.parameters()) == trainer.model.parameter_count()
        options = (BATCH, config.context, getattr(torch, precision), name == "compiled")
        steps[name] = partial(baselines.hybrid_stepper(model, stream, *options), 1e-3)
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
