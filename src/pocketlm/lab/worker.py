"""Runs happen in a second process, which is replaced if it dies, so that no crash can end an experiment.

It stays alive between runs, and so pays for imports, tokenizers and kernels once.
"""

import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import cloudpickle

from ..config.mixers import added_mixers, register_mixer
from ..errors import DivergedError, PocketError
from .provenance import provenance
from .record import Record

log = logging.getLogger(__name__)


class CrashError(PocketError):
    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class Worker:
    """Calls methods of the `Problem` that `source` describes."""

    def __init__(self, source: Record, threads: int | None, device: str) -> None:
        self._arguments = (source, threads, device)
        self._process: Any = None
        self._provenance: Record | None = None

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.kill()
            with suppress(OSError):
                self._process.communicate()
            self._process = None

    def _send(self, message: Any) -> None:
        cloudpickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def _start(self) -> None:
        try:
            mixers = cloudpickle.dumps(added_mixers())
        except (pickle.PicklingError, TypeError) as error:
            raise PocketError(
                f"a registered mixer cannot be sent to the process that trains ({error}): "
                "define it in a module that can be imported"
            ) from None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OPENBLAS_NUM_THREADS": "1"} | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._send((mixers, self._arguments))

    def call(self, method: str, *arguments: Any, advance: Callable[[float], None] | None = None) -> Any:
        try:
            if self._process is None:
                self._start()
            self._send((method, arguments))
            while True:
                kind, value = pickle.load(self._process.stdout)
                if kind == "result":
                    return value
                if kind == "error":
                    raise value
                if kind == "log":
                    log.log(*value)
                elif advance:
                    advance(value)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._process.wait()
            self.__exit__()
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise CrashError(
                f"the process that trains ended ({cause}); it may have run out of memory"
            ) from None

    def run(
        self, settings: Record, split: str, model_folder: Path | None, advance: Callable[[float], None]
    ) -> Record:
        """Train and score. A failure is an outcome like any other."""
        self._provenance = self._provenance or provenance()
        run: Record = {"seed": settings["seed"], "split": split, "given": settings}
        try:
            run |= {"status": "finished"} | self.call("run", settings, split, model_folder, advance=advance)
        except DivergedError as error:
            run |= {"status": "diverged", "error": str(error)}
        except PocketError as error:
            run |= {"status": "crashed", "error": str(error), "traceback": getattr(error, "details", "")}
            if isinstance(error, CrashError):
                self.__exit__()  # whatever it left behind must not reach the next run
        return run | {"provenance": self._provenance}


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this process
    gc.set_threshold(200_000)  # as the command line does, for a quicker start
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever a plugin prints stays out of the replies

    def reply(kind: str, value: Any) -> None:
        try:
            replies.write(pickle.dumps((kind, value)))
        except BrokenPipeError:
            os._exit(1)  # the parent was killed

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            reply("log", (record.levelno, record.getMessage()))

    logging.getLogger("pocketlm").addHandler(Forward())
    logging.getLogger("pocketlm").setLevel(logging.INFO)
    from .task_problem import TaskProblem
    from .text_problem import TextProblem

    problem: Any = None
    with suppress(EOFError):
        mixers, (source, threads, device) = pickle.load(sys.stdin.buffer)
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                if problem is None:
                    for name, entry in pickle.loads(mixers).items():
                        register_mixer(name, entry.module, entry.settings, branches=entry.branches)
                    kind = TaskProblem if source.get("task") else TextProblem
                    problem = kind(source, threads, device, lambda share: reply("progress", share))
                reply("result", getattr(problem, method)(*arguments))
            except PocketError as error:
                reply("error", error)
            except Exception as error:
                message = " ".join(f"{type(error).__name__}: {error}".split())
                reply("error", CrashError(message, traceback.format_exc()))
