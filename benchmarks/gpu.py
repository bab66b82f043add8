"""Run the GPU tests, then the GPU benchmarks, and write one table. It needs no network and no data.

python benchmarks/gpu.py --out gpu.md
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "src"))  # so that a bare checkout will do

import torch  # noqa: E402
from rates import trainer_of  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from pocketlm.kernels import gpu  # noqa: E402
from pocketlm.nn import H4, Attention, Delta, DplrCore  # noqa: E402

TESTS = ["tests/test_triton.py", "tests/test_scale.py::test_cuda_training_matches_the_cpu"]
WAYS = {"eager": {}, "graphs": {"cuda_graphs": True}, "compiled": {"compile": True}}
HEADER = "| Case | Ours, tokens/s | Peer | Ratio | Peak MB | Paths |\n|---|---|---|---|---|---|"


def seconds(work, repeats):
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


def peak(work):
    if not torch.cuda.is_available():
        return 0
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def row(case, tokens, ours, theirs):
    """Each side is a dict of ways to do the work, the plainest first, and is given its fastest."""
    works = [*ours.values(), *theirs.values()]
    for work in works:
        seconds(work, 1)
    repeats = {work: max(1, int(0.1 / seconds(work, 2))) for work in works}
    rounds = [{work: seconds(work, repeats[work]) for work in works} for _ in range(3)]
    rates = {work: tokens / statistics.median(times[work] for times in rounds) for work in works}
    names = [max(side, key=lambda name, side=side: rates[side[name]]) for side in (ours, theirs)]
    a, b = rates[ours[names[0]]], rates[theirs[names[1]]]
    memory = " against ".join(f"{peak(next(iter(side.values()))):,.0f}" for side in (ours, theirs))
    return f"| {case} | {a:,.0f} | {b:,.0f} | {a / b:.2f}x | {memory} | {' against '.join(names)} |"


def passes(module, x, before=bool):
    def work():
        before()
        with torch.autocast(x.device.type, torch.bfloat16):
            y, _ = module(x)
        torch.autograd.grad(y, [x, *(p for p in module.parameters() if p.requires_grad)], y.detach())

    return work


def core(width, size, batch, length, device):
    x = torch.randn(batch, length, width, device=device, requires_grad=True)
    sides = ({path: passes(DplrCore(width, size, path=path).to(device), x)} for path in ("scan", "fft"))
    return row(f"DPLR core, width {width}, state {size}", batch * length, *sides)


def taonet(batch, length, ways, device):
    def side(mixer):
        shape = {"preset": "taonet", "mixer": mixer, "batch_size": batch, "context": length}
        trainers = {way: trainer_of(shape | WAYS[way], device) for way in ways}
        for trainer in trainers.values():
            trainer.rehearse()
        return {trainer.machine.name: partial(next, trainer.steps()) for trainer in trainers.values()}

    return row(
        f"taonet dplr against attention, {batch} x {length}", batch * length, side("dplr"), side("attention")
    )


def h4(length, device):
    x = torch.randn(1, length, 256, device=device, requires_grad=True)
    flash = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(passes(Attention(256, heads=8).to(device), x))
    return row(
        f"h4 against attention, {length}",
        length,
        {"h4": passes(H4(256, heads=8).to(device), x)},
        {"flash": flash},
    )


def delta(batch, length, device):
    """Which of the two `delta` should prefer, where flash-linear-attention is installed."""
    x, mixer, installed = (
        torch.randn(batch, length, 256, device=device, requires_grad=True),
        Delta(256),
        gpu._installed,
    )

    def allow(borrowed):
        gpu._installed = installed if borrowed else lambda name: name != "fla" and installed(name)

    ours, theirs = (
        {name: passes(mixer.to(device), x, partial(allow, name == "fla"))} for name in ("memory", "fla")
    )
    return row(f"delta, {batch} x {length}", batch * length, ours, theirs)


def cases(small):
    """The most wanted first. Compiling takes longest, so it comes last."""
    if small:
        return [
            partial(core, 8, 4, 2, 16),
            partial(taonet, 1, 32, ["eager"]),
            partial(h4, 32),
            partial(delta, 1, 8),
        ]
    shapes = [(32, 512), (4, 512), (16, 512), (64, 512), (2, 8192)]
    return [
        *(partial(core, *sizes, 32, 512) for sizes in ((64, 256), (128, 16), (64, 64))),
        *(partial(taonet, *shape, ["eager", "graphs"]) for shape in shapes),
        *(partial(h4, 2**power) for power in (13, 15, 17)),
        *([partial(delta, 32, 512)] if gpu._installed("fla") else []),
        *(partial(taonet, *shape, list(WAYS)) for shape in shapes),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.md"))
    parser.add_argument("--seconds", type=float, default=400, help="no case starts later than this")
    parser.add_argument("--rehearse", action="store_true", help="tiny cases on the CPU, to try this script")
    arguments, started = parser.parse_args(), time.monotonic()
    if not arguments.rehearse and not torch.cuda.is_available():
        sys.exit("There is no CUDA device here; --rehearse tries this script on the CPU.")
    device, failed = torch.device("cpu" if arguments.rehearse else "cuda"), False

    def write(line, mode="a"):
        print(line, flush=True)
        with arguments.out.open(mode) as file:
            file.write(line + "\n")

    write(
        f"{'CPU' if arguments.rehearse else torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n", "w"
    )
    if not arguments.rehearse:
        command, environment = ["-m", "pytest", "-q", *TESTS], os.environ | {"PYTHONPATH": str(ROOT / "src")}
        failed = bool(subprocess.run([sys.executable, *command], cwd=ROOT, env=environment).returncode)
        write(f"Tests {'FAILED' if failed else 'passed'}.\n")
    write(HEADER)
    for case in cases(arguments.rehearse):
        name = f"{case.func.__name__} {case.args}"
        try:
            write(
                case(device)
                if time.monotonic() - started < arguments.seconds
                else f"| {name} | out of time |"
            )
        except Exception as error:  # one case must not cost the others their turn
            failed = True
            write(f"| {name} | failed: {type(error).__name__}: {str(error).splitlines()[:1]} |")
    for kernel, reason in gpu.refusals.items():
        write(f"\nThe kernel {kernel} was refused ({reason}).")
    sys.exit(failed or bool(gpu.refusals))


if __name__ == "__main__":
    main()
