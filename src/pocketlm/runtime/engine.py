"""Engines run a model over a window of tokens. The compiled one keeps the whole token loop out of Python."""

import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from ..formats.stored import StoredModel
from ..kernels.cpu import loss, tokens
from ..kernels.cpu.launch import run_on_threads
from ..kernels.cpu.target import INTEGER_DOT
from ..threads import ThreadGovernor, usable_threads
from .body import add_body
from .builder import CHUNK, Builder
from .forks import fork_points
from .program import ROWS, Program
from .sampling import Sampling, Tape

_WEIGHT_BYTES_A_THREAD = 2**19  # with less to read for a token, a thread costs more in barriers than it saves

_MOST_COPIED_BYTES, _FEWEST_SHARED_TOKENS = 2**24, 4096  # for scoring with a model on each thread
Scores = list[tuple[np.ndarray, np.ndarray]]


class Engine(ABC):
    name: str

    def __init__(self, stored: StoredModel, position: np.ndarray) -> None:
        self._tape = Tape(stored.config.context, stored.config.vocab_size, position)
        self._end_token = stored.tokenizer.end_of_text
        self._lock, self._unbounded = threading.Lock(), stored.config.unbounded
        self._sequence: list[int] | None = None  # what the state has read, but for its last token
        self._length = 0

    def score(self, windows: list[np.ndarray], counts: Sequence[int] | None = None) -> Scores:
        """For each window's last tokens, or all but its first: the nats, and whether each was likeliest.

        Neighbouring windows read once what they share before those tokens.
        """
        with self._lock:
            self._sequence = None
            return self._score(windows, [len(window) - 1 for window in windows] if counts is None else counts)

    def extend(self, sequence: list[int], draws: np.ndarray, sampling: Sampling) -> list[int]:
        """Append a token for each draw, or until the end token, and return the new ones.

        The list that the last call extended is not read again.
        """
        with self._lock:
            tape, context = self._tape, len(self._tape.tokens) - 1
            known, self._sequence = self._sequence, None
            start = len(sequence) - 1 if sequence is known and len(sequence) == self._length else 0
            if not start:
                self._reset()
            while self._unbounded:
                # The state holds the past, so the tape can start over.
                tape.position[0] = 0
                if len(sequence) - start + len(draws) <= context + 1 or start == len(sequence) - 1:
                    break
                stop = min(start + context, len(sequence) - 1)
                self._read(tape.write(np.array(sequence[start:stop])))
                start = stop
            length = tape.write(np.array(sequence[start:]), draws)
            self._extend(length, len(draws), sampling)
            new = tape.tokens[length : tape.position[0] + 1].tolist()
            sequence += new
            self._sequence, self._length = sequence, len(sequence)
            return new

    def prepare(self, sampling: Sampling) -> None:
        """Compile or load what `extend` needs, so that rates leave it out."""
        tokens.sample.bind(*self._tape.sample_arguments(np.zeros(1, np.float32), sampling, self._end_token))

    @abstractmethod
    def _reset(self) -> None: ...

    @abstractmethod
    def _score(self, windows: list[np.ndarray], counts: Sequence[int]) -> Scores: ...

    @abstractmethod
    def _read(self, length: int) -> None:
        """Read the tape up to `length`."""

    @abstractmethod
    def _extend(self, length: int, count: int, sampling: Sampling) -> None:
        """Read the tape up to `length`, and append up to `count` tokens."""


class CompiledEngine(Engine):
    def __init__(self, stored: StoredModel, threads: int | None = None) -> None:
        config, builder = stored.config, Builder(stored, usable_threads(threads))
        super().__init__(stored, builder.position)
        self.name = f"numba/{INTEGER_DOT if config.ternary else 'float32'}"
        self.builder, self._body = builder, builder.program
        hidden, last = add_body(builder, self._tape.tokens)

        name, bias = ("embedding", False) if config.tied else ("head", config.bias)
        head = builder.linear(name, config.width, (config.vocab_size,), bias, in_block=False)
        self._logits = builder.allocate(CHUNK, config.vocab_size)
        self._last_logits = builder.program = Program()
        head(last, self._logits, 1)
        self._losses = builder.program = Program()
        head(hidden, self._logits)
        self._targets, self._nats, self._hits = (
            np.zeros(CHUNK, kind) for kind in (np.int64, np.float32, np.int8)
        )
        outputs = (self._nats, None, self._hits, ROWS, config.vocab_size)
        builder.program.add(loss.cross_entropy, self._logits, self._targets, *outputs)
        self._step_threads = max(1, min(builder.threads, builder.weight_bytes // _WEIGHT_BYTES_A_THREAD))
        self._governor = None if threads else ThreadGovernor(self._step_threads)
        self._copies: list[CompiledEngine] = []

    def _reset(self) -> None:
        self.builder.reset()

    def _score(self, windows: list[np.ndarray], counts: Sequence[int]) -> Scores:
        """A small model's passes are too short to share, so each thread takes windows of its own."""
        builder, work = self.builder, np.cumsum([0, *counts])
        threads = min(builder.threads, len(windows) // 4)
        if threads < 2 or builder.weight_bytes > _MOST_COPIED_BYTES or work[-1] < _FEWEST_SHARED_TOKENS:
            return self._score_in_turn(windows, counts)
        self._copies += [CompiledEngine(builder.stored, 1) for _ in range(threads - len(self._copies))]
        cuts = work.searchsorted(np.linspace(0, work[-1], threads + 1)[1:-1]).tolist()
        parts = [slice(*pair) for pair in itertools.pairwise([0, *cuts, len(windows)])]
        with ThreadPoolExecutor(threads) as pool:
            found = pool.map(lambda copy, part: copy.score(windows[part], counts[part]), self._copies, parts)
            return list(itertools.chain(*found))

    def _score_in_turn(self, windows: list[np.ndarray], counts: Sequence[int]) -> Scores:
        builder, program, scores = self.builder, self._body + self._losses, []
        live, saved = (builder.position, *builder.states), {0: list[np.ndarray]()}
        for window, count, (start, forks) in zip(
            windows, counts, fork_points(windows, counts, builder.rewindable), strict=True
        ):
            # A cache of keys needs no copy: what follows the fork overwrites only its later part.
            self._reset()
            self._tape.write(window)
            for array, copy in zip(live, saved[start], strict=False):
                array[...] = copy
            saved = {depth: copies for depth, copies in saved.items() if depth <= start}
            for depth in forks:
                self._read(depth)
                saved[depth] = [array.copy() for array in live]
            self._read(len(window) - 1 - count)
            nats, hits, targets = np.empty(count, np.float32), np.empty(count, bool), window[-count:]
            for at in range(0, count, CHUNK):
                rows = min(CHUNK, count - at)
                self._targets[:rows] = targets[at : at + rows]
                program.run(rows, builder.threads_for(rows))
                nats[at : at + rows], hits[at : at + rows] = self._nats[:rows], self._hits[:rows]
            scores.append((nats, hits))
        return scores

    def _sampler(self, sampling: Sampling) -> Program:
        sampler = Program()
        sampler.add(tokens.sample, *self._tape.sample_arguments(self._logits, sampling, self._end_token))
        return self._body + self._last_logits + sampler

    def prepare(self, sampling: Sampling) -> None:
        self._sampler(sampling).run(1, 1, repeats=0)

    def _read(self, length: int) -> None:
        while unread := length - int(self._tape.position[0]):
            self._body.run(min(unread, CHUNK), self.builder.threads_for(unread))

    def _extend(self, length: int, count: int, sampling: Sampling) -> None:
        step, stop, unread = self._sampler(sampling), self._tape.stop, length - int(self._tape.position[0])
        stop[0] = 0
        if unread > 1:
            rows = (unread - 1) % CHUNK + 1
            self._read(length - rows)
            step.run(rows, self.builder.threads)
            count -= 1
        if count and not stop[0]:
            wall, cpu = time.perf_counter(), time.process_time()
            step.run(1, self._step_threads, count, stop)
            if self._governor:
                self._governor.record(time.perf_counter() - wall, time.process_time() - cpu, count)
                self._step_threads = self._governor.threads


class Stepper(Protocol):
    name: str

    def score(self, windows: list[np.ndarray], counts: Sequence[int]) -> Scores: ...
    def reset(self) -> None: ...
    def feed(self, tokens: np.ndarray) -> np.ndarray: ...


class SteppedEngine(Engine):
    """Drives a model that gives logits one call at a time, such as a PyTorch backbone."""

    def __init__(self, stored: StoredModel, stepper: Stepper) -> None:
        super().__init__(stored, np.zeros(1, np.int64))
        self.name, self._stepper = stepper.name, stepper

    def _reset(self) -> None:
        self._tape.position[0] = 0
        self._stepper.reset()

    def _score(self, windows: list[np.ndarray], counts: Sequence[int]) -> Scores:
        return self._stepper.score(windows, counts)

    def _read(self, length: int) -> None:
        self._logits = self._stepper.feed(self._tape.tokens[self._tape.position[0] : length])
        self._tape.position[0] = length

    def _extend(self, length: int, count: int, sampling: Sampling) -> None:
        tape = self._tape
        for seen in range(length, length + count):
            self._read(seen)
            run_on_threads(
                tokens.sample.bind(*tape.sample_arguments(self._logits, sampling, self._end_token)), 1
            )
            if tape.stop[0]:
                break
