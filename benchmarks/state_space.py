"""The recurrent mixers' speed: the DPLR core, `taonet`, mambapy, and stepping.

python benchmarks/state_space.py
"""

import argparse
import statistics
import time
import tracemalloc
from functools import partial

import baselines
import numpy as np
import torch
from common import interleaved, print_header, print_machine, print_row, spread
from mambapy.mamba import Mamba, MambaConfig
from rates import rate, trainer_of
from torch import nn
from torch.nn import functional

from pocketlm.config.model import ModelConfig
from pocketlm.lab.memory import peak_bytes
from pocketlm.nn import Backbone, DplrCore
from pocketlm.nn.weights import stored_of
from pocketlm.runtime.single_mixer import MixerStepper
from pocketlm.training.machine import keep_freed_memory


def compare(name, works, tokens, repeats):
    """Print the row of our work against a peer's."""
    for work in works:
        work()
    rates = interleaved(
        {index: partial(rate, work, tokens) for index, work in enumerate(works)}, repeats
    ).values()
    ours, theirs = map(statistics.median, rates)
    memory = " against ".join(f"{peak_bytes(work) / 1e6:,.0f}" for work in works)
    print_row(name, *map(spread, rates), f"{ours / theirs:.2f}x", memory)


def core_pass(core, path, inputs):
    core.path = path
    outputs, _ = core(inputs)
    torch.autograd.grad(outputs, [inputs, *core.parameters()], outputs.detach())


def report_core(repeats):
    print_header("Core", "`scan`, tokens/s", "`fft`", "Ratio", "Peak MB")
    for width, size in ((64, 256), (128, 16), (64, 64)):
        core, inputs = DplrCore(width, size), torch.randn(32, 512, width, requires_grad=True)
        works = [partial(core_pass, core, path, inputs) for path in ("scan", "fft")]
        compare(f"width {width}, state {size}", works, 32 * 512, repeats)


def report_taonet(repeats):
    print_header("Batch x length", "`dplr`, tokens/s", "`attention`", "Ratio", "Peak MB")
    for batch, length in ((4, 512), (16, 512), (64, 512), (2, 4096)):
        settings = {"preset": "taonet", "batch_size": batch, "context": length}
        works = [
            partial(next, trainer_of(settings | {"mixer": name}).steps()) for name in ("dplr", "attention")
        ]
        compare(f"{batch} x {length}", works, batch * length, repeats)


class MambaModel(nn.Module):
    def __init__(self, vocabulary, width, layers):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(vocabulary, width), nn.RMSNorm(width)
        self.body = Mamba(MambaConfig(d_model=width, n_layers=layers, pscan=True))

    def forward(self, tokens):
        return self.norm(self.body(self.tokens(tokens))) @ self.tokens.weight.T


def report_mamba(repeats):
    """The peer has more layers, as its blocks have no feed-forward, and gets its faster precision."""
    print_header("Model", "pocketlm, tokens/s", "mambapy", "Ratio", "Peak MB")
    for mixer in ("selective", "delta"):
        trainer = trainer_of(
            {"mixer": mixer, "width": 128, "layers": 4, "context": 256, "batch_size": 8, "vocab_size": 1024}
        )
        ours, tokens = trainer.model.parameter_count(), torch.randint(1024, (2**16,))
        sizes = {
            model: sum(p.numel() for p in model.parameters())
            for model in (MambaModel(1024, 128, n) for n in range(3, 9))
        }
        peer = max((model for model in sizes if sizes[model] <= ours), key=sizes.get)
        steps = [baselines.adamw_stepper(peer, tokens, 8, 256, lowered) for lowered in (False, True)]
        best = max(steps, key=lambda step: max(rate(step, 1) for _ in range(2)))
        compare(
            f"`{mixer}`, {ours:,} weights against {sizes[peer]:,}",
            [partial(next, trainer.steps()), best],
            8 * 256,
            repeats,
        )


@torch.inference_mode()
def eager_steps(mixer, system, inputs):
    """Enhanced Gamma in a plain loop, with the system discretised beforehand."""
    state, outputs = torch.zeros(len(system.dense)), []
    (w_in, b_in), (w_out, b_out) = (
        (gate.weight, gate.bias) for gate in (mixer.input_gate, mixer.output_gate)
    )
    mix, gain = mixer.mix.weight, mixer.gain
    for z in inputs:
        u = z * torch.addmv(b_in, w_in, z).sigmoid()
        state = torch.addmv(system.dense @ state, system.write, u)
        y = functional.gelu(torch.addmv(system.skip * u, system.read, state))
        outputs.append(gain * (mix @ (y * torch.addmv(b_out, w_out, z).sigmoid())))
    return torch.stack(outputs).numpy()


def stepping_parts(width, size, length):
    settings = {"gamma": {"state_size": size, "shift": "none"}}
    model = Backbone(
        ModelConfig(width=width, layers=1, context=length, mixer=["gamma"], mixer_settings=settings)
    )
    mixer = model.blocks[0].mixer.requires_grad_(False)
    for gate in (mixer.input_gate, mixer.output_gate):
        gate.weight.normal_(0, width**-0.5)
    mixer.gain.fill_(1)
    stored = stored_of(model)
    return mixer, MixerStepper(stored), torch.randn(length, width)


def report_stepping(repeats):
    print_header("Enhanced Gamma", "Runtime, tokens/s", "Eager loop", "Ratio", "Match MSE")
    torch.set_num_threads(1)
    for width, size in ((32, 32), (64, 32), (128, 64)):
        mixer, stepper, inputs = stepping_parts(width, size, 4096)
        works = {
            "ours": partial(stepper.step_through, inputs.numpy()),
            "eager": partial(eager_steps, mixer, mixer.core.system(), inputs),
        }
        whole = mixer(inputs[None])[0][0].numpy()
        np.testing.assert_allclose(works["eager"](), whole, atol=1e-4)
        error = np.square(works["ours"]() - whole, dtype=float).mean()
        rates = interleaved(
            {name: partial(rate, work, len(inputs)) for name, work in works.items()}, repeats
        ).values()
        ours, theirs = map(statistics.median, rates)
        print_row(
            f"width {width}, state {size}", *map(spread, rates), f"{ours / theirs:.1f}x", f"{error:.0e}"
        )
    print_header("Tokens so far", "Tokens/s", "Traced MB", "Match MSE")
    state = None
    tracemalloc.start()
    for block in range(256):
        inputs.normal_()
        started = time.perf_counter()
        stepped = stepper.step_through(inputs.numpy(), fresh=block == 0)
        seconds = time.perf_counter() - started
        whole, state = mixer(inputs[None], state)
        if block in (1, 15, 255):
            error = np.square(stepped - whole[0].numpy(), dtype=float).mean()
            print_row(
                f"{(block + 1) * 4096:,}",
                f"{4096 / seconds:,.0f}",
                f"{tracemalloc.get_traced_memory()[0] / 1e6:.1f}",
                f"{error:.0e}",
            )


REPORTS = {"core": report_core, "taonet": report_taonet, "mamba": report_mamba, "stepping": report_stepping}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=REPORTS, default=list(REPORTS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    keep_freed_memory()  # the peers gain from it too
    print_machine()
    for name in arguments.only:
        REPORTS[name](arguments.repeats)


if __name__ == "__main__":
    main()
