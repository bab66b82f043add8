"""Several processes that train one model, as `torchrun` starts them."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from ..errors import PocketError

T = TypeVar("T")
_PATIENCE = timedelta(hours=6)  # the first process may have a large corpus to prepare


@dataclass(frozen=True)
class Ranks:
    own: int = 0
    count: int = 1

    @property
    def first(self) -> bool:
        """It alone plans, validates and writes."""
        return self.own == 0

    def parts(self, rows: int, accumulate: int) -> list[slice]:
        """This process's share of a step's rows, in as many parts as it takes in turn."""
        cuts = [
            rows * (self.own * accumulate + at) // (self.count * accumulate) for at in range(accumulate + 1)
        ]
        return [slice(*pair) for pair in itertools.pairwise(cuts)]

    def summed(self, values: Sequence[float]) -> list[float]:
        """Over the CPU, so that a GPU does not have to finish first."""
        if self.count == 1:
            return list(values)
        distributed.all_reduce(sums := torch.tensor(values, dtype=torch.float64))
        return sums.tolist()

    def from_first(self, work: Callable[[], T]) -> T:
        """Only the first process does the work. All get its result, or its refusal."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.first:
            try:
                outcome[0] = work()
            except PocketError as error:
                outcome[0] = error
        distributed.broadcast_object_list(outcome, device=torch.device("cpu"))
        if isinstance(outcome[0], PocketError):
            raise outcome[0]
        return outcome[0]


def restarted() -> bool:
    """Whether `torchrun` has started this process again, after one of them died."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


@contextmanager
def joined(device: torch.device) -> Iterator[tuple[Ranks, torch.device]]:
    """This process's place, and its own GPU if `device` names none."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "RANK" not in os.environ:
        yield Ranks(), device
        return
    if device.type == "mps":
        raise PocketError("several processes cannot share an MPS device: use one, or --device cpu")
    if device.type == "cuda":
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        )
        torch.cuda.set_device(device)
    ours, logger = not distributed.is_initialized(), logging.getLogger("pocketlm")
    if ours:
        store, own, count = next(distributed.rendezvous("env://"))
        # The store outlives a restart, and still holds the addresses of the processes that died.
        store = distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=own, world_size=count, timeout=_PATIENCE)
    ranks, level = Ranks(distributed.get_rank(), distributed.get_world_size()), logger.level
    logger.setLevel(level if ranks.first else logging.ERROR)
    try:
        yield ranks, device
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error):
            raise
        raise PocketError(
            "another process of this run has stopped: start them all again with --resume"
        ) from error
    finally:
        logger.setLevel(level)
        if ours:
            distributed.destroy_process_group()
