"""Packed `llama-24m`: size, quality, start-up, and speed against llama.cpp.

python benchmarks/decode.py tinyshakespeare.txt
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import llama_peer
from common import interleaved, pocketlm_command, print_header, print_machine, print_row, run_pocketlm, spread

import pocketlm
from pocketlm.formats.reader import read_model

CONTEXT = 2304
# Prompt tokens, new tokens, and the rate to read.
MEASURES = {
    "decode": (8, 128, "decode"),
    "prefill of 256": (256, 2, "prefill"),
    "decode at depth 2,048": (2048, 64, "decode"),
}


def prepare(text, work, seconds):
    """Train on the first 90%, then stretch the context with one more step, so that depth 2,048 fits."""
    cut = len(text) * 9 // 10
    (work / "train.txt").write_text(text[:cut], encoding="utf-8")
    (work / "test.txt").write_text(text[cut:], encoding="utf-8")
    if not (work / "long.pocket").exists():
        run_pocketlm(
            "train", work / "train.txt", "--out", work / "trained", "--preset", "llama-24m", "--time", seconds
        )
        stretch = (
            "--init",
            work / "trained",
            "--context",
            CONTEXT,
            "--steps",
            1,
            "--set",
            "learning_rate=1e-9",
        )
        run_pocketlm("train", work / "train.txt", "--out", work / "long", *stretch)
        for name in ("trained", "long"):
            run_pocketlm("export", work / name, "--format", "packed", "--out", work / f"{name}.pocket")


def first_token_seconds(model, environment=None):
    command = pocketlm_command("generate", model, "--ignore-eos", "--seed", 0)
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    ) as process:
        assert process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    return seconds


def report_file(work):
    packed = work / "trained.pocket"
    trained, scored = (
        run_pocketlm("eval", path, work / "test.txt")["bits_per_byte"] for path in (work / "trained", packed)
    )
    print_header("Measure", "Result")
    print_row("Packed size", f"{packed.stat().st_size / 1e6:.2f} MB")
    print_row(
        "Bits per byte, trained and packed", f"{trained:.4f} and {scored:.4f} ({scored / trained - 1:+.3%})"
    )
    with tempfile.TemporaryDirectory() as cache:
        first, *warm = (
            first_token_seconds(packed, os.environ | {"NUMBA_CACHE_DIR": cache}) for _ in range(8)
        )
    print_row("Process start to first token, first run", f"{first:.1f} s")
    print_row("The same with a warm cache", f"{spread(warm, '.2f')} s")


def our_run(model, prompt, count):
    return model.stream(prompt, max_tokens=count, temperature=0, ignore_eos=True).summary()


def report_speed(work, text, repeats):
    stored = read_model(work / "long.pocket")
    pocketlm.export(stored.path, work / "peer.gguf", format="gguf", dtype="q8_0", overwrite=True)
    peer_model, tokenizer = llama_peer.load_model(work / "peer.gguf"), stored.tokenizer
    print_header(
        "Tokens/s", "Threads", "pocketlm", "llama.cpp", "Ratio", "Its best settings", "Same first token"
    )
    for threads in (1, 2):
        model = pocketlm.load(stored.path, threads=threads)
        for name, (length, count, phase) in MEASURES.items():
            prompt, rate = (
                tokenizer.decode(tokenizer.encode(text)[: length - 1]),
                f"{phase}_tokens_per_second",
            )
            ids = [tokenizer.end_of_text, *tokenizer.encode(prompt).tolist()]
            peers = {
                s: llama_peer.Llama(peer_model, len(tokenizer), length + 256, threads, *s)
                for s in llama_peer.SETTINGS
            }
            runs = {setting: partial(peer.generate, ids, count) for setting, peer in peers.items()}
            trials = interleaved(runs, 2)
            best = max(trials, key=lambda setting: max(result[rate] for result in trials[setting]))
            our_run(model, prompt, count)
            results = interleaved(
                {"ours": partial(our_run, model, prompt, count), "peer": runs[best]}, repeats
            )
            ours, theirs = ([result[rate] for result in side] for side in results.values())
            agree = len({side[0]["token_ids"][0] for side in results.values()}) == 1
            ratio = f"{statistics.median(ours) / statistics.median(theirs):.1f}x"
            settings = f"flash attention {'on' if best[0] else 'off'}, cache {best[1]}/{best[2]}"
            print_row(name, threads, spread(ours), spread(theirs), ratio, settings, "yes" if agree else "no")
            for peer in peers.values():
                peer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--train-seconds", type=float, default=120)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--work", type=Path, help="keep the models here, and reuse them")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.work or Path(temporary)
        work.mkdir(exist_ok=True)
        prepare(text, work, arguments.train_seconds)
        report_file(work)
        report_speed(work, text[:50_000], arguments.repeats)


if __name__ == "__main__":
    main()
