"""The training loop, for any objective."""

import copy
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..config.mixers import added_mixers
from ..config.training import TrainingConfig
from ..errors import DivergedError
from ..nn import Backbone
from ..nn.contract import check_added_mixers
from .machine import Machine
from .optimizer import Optimizer
from .ranks import Ranks
from .readback import Readback


@dataclass
class Position:
    """How far a run has come."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    loss: float = 0.0  # of the latest step

    @property
    def note(self) -> str:
        return f"loss {self.loss:.4g}  {self.tokens / self.seconds:,.0f} tokens/s"


class Objective(ABC):
    step_tokens: int  # the tokens that the latest step trained on, counted as if nothing were merged
    epoch_tokens: float
    ranks = Ranks()  # set by the trainer; each process yields the parts of its own share
    rehearsal_points: tuple[float, ...] = (1.0,)  # a point of progress for each shape of batch

    @abstractmethod
    def losses(self, model: Backbone, position: Position, progress: float) -> Iterator[Tensor]:
        """Parts that add up to the mean loss of the step. Each one's gradient is taken before the next."""

    def state(self) -> dict[str, Tensor]:
        """Live tensors that later steps depend on."""
        return {}


class _NextPart(nn.Module):
    """DistributedDataParallel needs each forward pass to be a call of the module that it wraps."""

    def __init__(self, model: Backbone) -> None:
        super().__init__()
        self.model = model

    def forward(self, parts: Iterator[Tensor]) -> Tensor | None:
        return next(parts, None)


class Trainer:
    def __init__(
        self, model: Backbone, objective: Objective, config: TrainingConfig, machine: Machine
    ) -> None:
        check_added_mixers(model.config, machine.device)
        self.model, self.objective = model.to(machine.device), objective
        self.config, self.machine = config, machine
        self.optimizer = Optimizer(model, config, machine.dtype)
        self.position = Position()
        self._forward, self._readback, objective.ranks = model, Readback(), machine.ranks
        if machine.compiled:
            self._forward = copy.copy(model)  # it shares the weights, and leaves validation uncompiled
            self._forward.hidden = torch.compile(model.hidden)  # type: ignore[method-assign]
        self._next_part: nn.Module = _NextPart(model)
        if machine.ranks.count > 1:
            self._next_part = nn.parallel.DistributedDataParallel(
                self._next_part, find_unused_parameters=bool(added_mixers())
            )
        self._slow_step = 0.0

    def state(self) -> dict[str, Tensor]:
        """Every live tensor that the next step depends on, but for the random generators."""
        parts = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state(),
            "objective": self.objective.state(),
        }
        return {
            f"{owner}.{name}": value for owner, tensors in parts.items() for name, value in tensors.items()
        }

    def summary(self) -> dict[str, Any]:
        position = self.position
        return {
            "steps": position.steps,
            "train_seconds": position.seconds,
            "tokens_per_second": position.tokens / position.seconds,
            "parameters": self.model.parameter_count(),
            "backend": self.machine.name,
        }

    def epochs(self) -> float:
        return self.position.tokens / self.objective.epoch_tokens

    def progress(self) -> float:
        """The share spent of whichever limit is nearest."""
        config, position = self.config, self.position
        return max(
            position.seconds / (config.time or math.inf),
            position.steps / (config.steps or math.inf),
            position.tokens / (config.tokens or math.inf),
            self.epochs() / (config.max_epochs or math.inf),
        )

    def learning_rate(self) -> float:
        """A short rise, a plateau, then a fall to zero."""
        config, progress = self.config, self.progress()
        next_step = progress / self.position.steps if self.position.steps else 1 / (config.steps or 1000)
        rise = (progress + next_step) / config.warmup if config.warmup else 1.0
        fall = (1 - progress) / config.cooldown if config.cooldown else 1.0
        if config.cooldown_shape == "cosine":
            fall = math.sin(math.pi / 2 * min(fall, 1)) ** 2
        return config.learning_rate * max(0.0, min(1.0, rise, fall))

    def finished(self) -> bool:
        # A time budget is a bound, so leave room for a step that is slower than any recent one.
        limit = self.config.time or math.inf
        margin = max(2 * self._slow_step, min(0.003 * limit, 0.25))
        return self.position.steps > 0 and (self.progress() >= 1 or self.position.seconds + margin > limit)

    def _step(self, progress: float, rate: float) -> Tensor:
        """Returns this process's part of the loss."""
        parts, count = self.objective.losses(self._forward, self.position, progress), self.machine.ranks.count
        total = torch.zeros((), device=self.machine.device)
        for later in reversed(range(self.config.accumulate)) if count > 1 else itertools.repeat(0):
            with self._next_part.no_sync() if later else nullcontext():  # type: ignore[operator]
                with self.machine.forward_pass():
                    if (loss := self._next_part(parts)) is None:
                        break
                (loss * count if count > 1 else loss).backward()  # the processes' gradients are averaged
            total += loss.detach()
        self.optimizer.step(rate)
        return total

    def rehearse(self) -> None:
        """Take steps and undo them, so that compiling and first allocations stay outside the budget."""
        saved = {name: value.clone() for name, value in self.state().items()}
        self.model.train()
        for progress in self.objective.rehearsal_points:
            self._step(progress, 0.0)
        for name, value in self.state().items():
            value.copy_(saved[name])
        if self.machine.device.type == "cuda":
            torch.cuda.synchronize(self.machine.device)

    def steps(self) -> Iterator[Position]:
        """Train, yielding after each step. Time spent by the caller is not counted."""
        position, ranks = self.position, self.machine.ranks
        while not self.finished():
            started, cpu_started = time.perf_counter(), time.process_time()
            # Dropout depends on the step alone, so a resumed run needs no generator state.
            seed = self.config.seed * 1_000_003 + position.steps * ranks.count + ranks.own
            _seed_generator(self.machine.device, seed % 2**63)
            loss = self._readback.exchange(self._step(self.progress(), self.learning_rate()))
            # All go by the first one's clock, so they agree on the rate and on when to stop.
            loss, elapsed = ranks.summed([loss, (time.perf_counter() - started) * ranks.first])
            if not math.isfinite(loss):
                raise DivergedError(
                    f"the loss became {loss} at step {position.steps + 1}; lower learning_rate"
                )
            if governor := self.machine.governor:
                governor.record(elapsed, time.process_time() - cpu_started)
                if governor.threads != torch.get_num_threads():
                    torch.set_num_threads(governor.threads)
            self._slow_step = max(elapsed, 0.9 * self._slow_step)
            position.steps += 1
            position.tokens += self.objective.step_tokens
            position.seconds += elapsed
            position.loss = loss
            yield position
        self._readback.settle()


def _seed_generator(device: torch.device, seed: int) -> None:
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every backend, slowly
    else:
        torch.manual_seed(seed)
