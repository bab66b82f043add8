"""What a task provides, and how a model is trained and scored on one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config.training import RunConfig
from ..kernels import ops
from ..nn import Backbone
from ..training.loop import Objective, Position
from ..training.machine import Machine

UNSCORED = -1  # a class label that has no loss
SCORING_BATCH = 50


class Examples(NamedTuple):
    inputs: np.ndarray  # ids [batch, time] or features [batch, time, features]
    targets: np.ndarray  # class labels, or values for the last positions of each row


class Task(ABC):
    model: dict[str, Any]  # the backbone's input and head
    defaults: dict[str, Any]  # settings that suit it
    length: int
    names: Sequence[str] = ()  # of a forecast's features
    epoch_examples: float = float("inf")

    @abstractmethod
    def training_examples(self, random: np.random.Generator, count: int, progress: float) -> Examples: ...

    @abstractmethod
    def test_examples(self, random: np.random.Generator) -> Examples:
        """Examples that training never sees."""

    def baselines(self, test: Examples) -> dict[str, np.ndarray]:
        """Simple methods' predictions, by name."""
        return {}

    def scores(
        self, test: Examples, predictions: np.ndarray, baselines: dict[str, np.ndarray]
    ) -> dict[str, float]:
        scored = test.targets != UNSCORED
        accuracy = float((predictions == test.targets)[scored].mean())
        return {"accuracy": accuracy, "chance": 1 / self.model["outputs"], "scored": int(scored.sum())}


def _regressed(outputs: Tensor, inputs: Tensor, count: int) -> Tensor:
    """The head predicts the change from the latest value."""
    return (outputs.float() + inputs)[:, -count:]


class TaskObjective(Objective):
    def __init__(self, task: Task, run: RunConfig, device: torch.device) -> None:
        self._task, self._config, self._device = task, run.training, device
        self.step_tokens = run.training.batch_size * task.length
        self.epoch_tokens = task.epoch_examples * task.length

    def losses(self, model: Backbone, position: Position, progress: float) -> Iterator[Tensor]:
        random = np.random.default_rng([self._config.seed, 0, position.steps])
        examples = self._task.training_examples(random, self._config.batch_size, progress)
        self.step_tokens = examples.inputs.shape[0] * examples.inputs.shape[1]
        inputs, targets = (torch.from_numpy(part).to(self._device) for part in examples)
        outputs, _ = model(inputs)
        if targets.is_floating_point():
            yield (_regressed(outputs, inputs, targets.shape[1]) - targets).square().mean()
        else:
            yield ops.cross_entropy(outputs, targets).sum() / (targets != UNSCORED).sum()


def _batches(examples: Examples, device: torch.device) -> Iterator[Tensor]:
    for start in range(0, len(examples.inputs), SCORING_BATCH):
        yield torch.from_numpy(examples.inputs[start : start + SCORING_BATCH]).to(device)


@torch.no_grad()
def predict(model: Backbone, examples: Examples, machine: Machine) -> np.ndarray:
    """Classes or values, shaped like the targets."""
    model.eval()
    predictions = []
    for inputs in _batches(examples, machine.device):
        with machine.forward_pass():
            outputs, _ = model(inputs)
        regression = model.config.head == "regression"
        predictions.append(
            _regressed(outputs, inputs, examples.targets.shape[1]) if regression else outputs.argmax(-1)
        )
    return torch.cat(predictions).cpu().numpy()
