"""Keep two processes from writing the same files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from ..errors import PocketError


class BusyError(PocketError):
    """Another process holds the lock."""


@contextmanager
def held(path: Path, wait: bool = False) -> Iterator[None]:
    """A lock that ends with its process, however that ends."""
    lock = filelock.FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise BusyError(
            f"another run is writing to {path.parent}: wait for it, or choose another --out"
        ) from None
    except OSError as error:
        raise PocketError(f"cannot write to {path.parent}: {error.strerror}; choose another --out") from None
    try:
        yield
    finally:
        lock.release()
