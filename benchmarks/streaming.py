"""A corpus larger than the memory it may use: the rate of preparing it, and the peak of private memory.

python benchmarks/streaming.py web.jsonl.gz    # it writes 2 GB, and a token store in the cache
"""

import json
import os
import subprocess
import time
from pathlib import Path

from common import interleaved, pocketlm_command, print_header, print_row, run_parts, spread

from pocketlm.data.documents import read_documents
from pocketlm.data.stream import Source
from pocketlm.data.tokenizer_kinds import make_tokenizer
from pocketlm.formats import token_store


def corpus(texts, folder, size):
    """The texts over and over. Words are shared only within a batch, which is shorter than one copy."""
    block = "".join(json.dumps({"text": document}) + "\n" for document in read_documents(texts)).encode()
    if not (path := folder / f"{size}.jsonl").exists():
        with path.open("wb") as file:
            file.writelines([block] * -(-size // len(block)))
    return path


def rate(texts, folder):
    """Ours is both passes over the file. The library gets the texts in memory, and returns no arrays."""
    path, token_store._ROOT = corpus(texts, folder, 40_000_000), folder / "cache"
    documents = read_documents(path)
    tokenizer = make_tokenizer("bpe", documents, 8192)

    def ours():
        for old in token_store._ROOT.rglob("*.*"):
            old.unlink()
        token_store.TokenStore(Source(path, "text", None), True, bool).tokens(tokenizer, None, bool)

    def library():
        for at in range(0, len(documents), 1000):
            tokenizer._inner.encode_batch_fast(documents[at : at + 1000], add_special_tokens=False)

    def megabytes_a_second(work):
        started = time.perf_counter()
        work()
        return path.stat().st_size / 1e6 / (time.perf_counter() - started)

    rates = interleaved({work: lambda work=work: megabytes_a_second(work) for work in (ours, library)}, 3)
    print_header("MB/s, pocketlm", "The library's batches")
    print_row(*(spread(side, ".1f") for side in rates.values()))


def memory(texts, folder):
    path, environment = (
        corpus(texts, folder, 2 * 10**9),
        os.environ | {"XDG_CACHE_HOME": str(folder / "cache")},
    )
    everything = ("--set", "text_limit=null", "--set", "vocab_size=8192")
    print_header("2 GB, 50 steps", "Seconds", "Peak private MB")
    for name, options in {
        "All of it": everything,
        "Again": everything,
        "What the budget can read": (),
    }.items():
        command = pocketlm_command(
            "train", path, "--out", folder / "model", "--overwrite", "--steps", 50, *options
        )
        started, peak = time.perf_counter(), 0
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(status.partition("RssAnon:")[2].partition("kB")[0] or 0))
                time.sleep(0.05)
        assert process.returncode == 0
        print_row(name, f"{time.perf_counter() - started:.0f}", f"{peak / 1000:.0f}")


if __name__ == "__main__":
    run_parts(__doc__, rate, memory)
