"""The command line. Each command parses, calls the library and prints; heavy imports wait until it runs."""

import functools
import gc
import logging
import os
import sys
from typing import Annotated

import typer

from ..errors import PocketError
from . import (
    bench,
    compare,
    demo,
    doctor,
    evaluate,
    export,
    generate,
    inspect,
    report,
    search,
    sweep,
    task,
    train,
    train_stage,
)

app = typer.Typer(
    help="Train, compare and run small language models on the machine you have.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    train.train,
    evaluate.eval,
    generate.generate,
    export.export,
    inspect.inspect,
    task.task,
    compare.compare,
    sweep.sweep,
    sweep.trial,
    report.report,
    search.index,
    search.search,
    search.ask,
    search.eval_search,
    train_stage.train_stage,
    bench.bench,
    doctor.doctor,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("pocketlm", version("pocketlm"))
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@functools.cache
def _print_once(notice: str) -> None:
    print(notice, file=sys.stderr)  # looked up each time: a progress bar swaps it


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_once(record.getMessage())


def _run() -> int:
    try:
        return app(prog_name="pocketlm", standalone_mode=False) or 0
    except PocketError as error:
        message, status = str(error), 1
    except OSError as error:
        message, status = f"{error}; check the path and the free space", 1
    except MemoryError:
        message, status = "out of memory: use a smaller model or less text", 1
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer's usage errors, whose classes are private to it
            raise
        if len(sys.argv) == 1:
            return 2  # the help has been shown
        message, status = f"{error.format_message().rstrip('.')}; see --help", 2
    print("error:", " ".join(message.splitlines()), file=sys.stderr)
    return status


def main() -> None:
    logger = logging.getLogger("pocketlm")
    logger.addHandler(_Notices())
    logger.setLevel(logging.INFO)
    # Start-up makes many objects and little garbage; the default threshold rescans them again and again.
    gc.set_threshold(200_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle BLAS threads would spin on our cores
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    status = _run()
    gc.freeze()  # spares the final collection at exit
    sys.exit(status)
