"""How many threads to use: no more than the cores, and fewer while other programs hold some of them."""

import os

from .errors import PocketError

_MOST_UNASKED = 8
_WINDOW_SECONDS = 0.05
_STARVED = 0.8  # busy cores for each thread, below which fewer threads are worth a try


def checked_threads(threads: int | None) -> int | None:
    if threads is not None and not 1 <= threads <= 1024:
        raise PocketError(f"threads is {threads}: give a number from 1 to 1024")
    return threads


def usable_threads(wanted: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, wanted or _MOST_UNASKED)


class ThreadGovernor:
    """Threads spin while they wait for each other, so losing one core can slow them tenfold.

    A change is tried for one window, and kept only if the steps got faster.
    """

    def __init__(self, most: int) -> None:
        self.threads = self._most = most
        self._wall = self._cpu = 0.0
        self._steps = 0
        self._before: tuple[int, float] | None = None  # threads and seconds a step, during a trial
        self._pause = 0.0  # seconds until the next trial

    def record(self, wall: float, cpu: float, steps: int = 1) -> None:
        self._wall, self._cpu, self._steps = self._wall + wall, self._cpu + cpu, self._steps + steps
        if self._wall < _WINDOW_SECONDS:
            return
        pace, busy = self._wall / self._steps, self._cpu / self._wall
        self._pause -= self._wall
        if self._before:
            threads, earlier_pace = self._before
            if pace > earlier_pace:
                self.threads = threads
            # A trial can go badly, so trials get a small share of the time.
            self._before, self._pause = None, 30 * max(self._wall, earlier_pace)
        elif self._pause <= 0:
            wanted = max(1, int(busy)) if busy < _STARVED * self.threads else self._most
            if wanted != self.threads:
                self._before, self.threads = (self.threads, pace), wanted
        self._wall = self._cpu = 0.0
        self._steps = 0
