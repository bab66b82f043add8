"""What our own embedder and reranker are trained on."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..config.training import RunConfig
from ..data.batches import Shuffled
from ..data.tokenizer import Tokenizer
from ..kernels.layout import Layout
from ..kernels.merging import padded_matrix
from ..nn import Backbone
from ..training.loop import Objective, Position
from .collections import Collection
from .own import paired, single
from .sources import searched_text

NEGATIVES = 3  # for each question in a reranker's step
_ALIGNMENT = 16


class _Pairs(Objective):
    def __init__(self, pairs: Collection, tokenizer: Tokenizer, run: RunConfig, device: torch.device) -> None:
        self._tokenizer, self._context, self._device = tokenizer, run.model.context, device
        self._config, self._questions = run.training, pairs.questions
        texts = [searched_text(passage.title, passage.text) for passage in pairs.passages.values()]
        self._passages = dict(zip(pairs.passages, tokenizer.encode_all(texts), strict=True))
        self._asked = tokenizer.encode_all([question.text for question in pairs.questions])
        self._order = Shuffled(len(self._asked), run.training.seed)
        shown = (self._passages[min(question.relevant)][: self._context] for question in pairs.questions)
        self.epoch_tokens = sum(map(len, self._asked)) + sum(map(len, shown))

    def _batch(self, position: Position) -> tuple[list[int], list[str], np.random.Generator]:
        """The step's questions, a relevant passage for each, and a generator for the rest."""
        size, random = self._config.batch_size, np.random.default_rng([self._config.seed, position.steps])
        batch = [self._order[position.steps * size + row] for row in range(size)]
        self.step_tokens = 0
        return batch, [str(random.choice(list(self._questions[at].relevant))) for at in batch], random

    def _outputs(self, model: Backbone, sequences: Sequence[np.ndarray]) -> Tensor:
        """The shorter and the longer half are padded apart."""
        self.step_tokens += sum(map(len, sequences))
        order, parts = np.argsort([len(sequence) for sequence in sequences], kind="stable"), []
        for half in np.array_split(order, min(2, len(order))):
            tokens = padded_matrix([sequences[at] for at in half]).clip(min=0)
            time = min(self._context, tokens.shape[1] + -tokens.shape[1] % _ALIGNMENT)
            inputs = torch.from_numpy(np.pad(tokens, [(0, 0), (0, time - tokens.shape[1])])).long()
            lengths = torch.tensor([len(sequences[at]) for at in half], device=self._device)
            parts.append(model(inputs.to(self._device), None, Layout.padded(lengths, time))[0])
        return torch.cat(parts).float()[order.argsort()]


class Contrastive(_Pairs):
    """InfoNCE from each question to the passages of its batch."""

    def __init__(
        self,
        pairs: Collection,
        tokenizer: Tokenizer,
        run: RunConfig,
        device: torch.device,
        temperature: float,
    ) -> None:
        super().__init__(pairs, tokenizer, run, device)
        self._temperature = temperature

    def losses(self, model: Backbone, position: Position, progress: float) -> Iterator[Tensor]:
        batch, names, _ = self._batch(position)
        asked, passages = (
            self._outputs(
                model, [single(self._tokenizer, ids[: self._context - 1].tolist()) for ids in texts]
            )
            for texts in ([self._asked[at] for at in batch], [self._passages[name] for name in names])
        )
        # Another question's passage is no negative if it answers this one too.
        also_right = np.array([[name in self._questions[at].relevant for name in names] for at in batch])
        hidden = torch.from_numpy(also_right & ~np.eye(len(batch), dtype=bool)).to(self._device)
        logits = ((asked[:, None] * passages).sum(-1) / self._temperature).masked_fill(hidden, -torch.inf)
        yield functional.cross_entropy(logits, torch.arange(len(batch), device=self._device))


class HardNegatives(_Pairs):
    """The right passage against wrong ones that share the question's words.

    A softmax over them teaches the order, and a sigmoid on each makes the logit mean the odds.
    """

    def __init__(
        self,
        pairs: Collection,
        tokenizer: Tokenizer,
        run: RunConfig,
        device: torch.device,
        wrong: list[list[str]],
    ) -> None:
        super().__init__(pairs, tokenizer, run, device)
        self._wrong = wrong
        self.epoch_tokens *= 1 + NEGATIVES

    def losses(self, model: Backbone, position: Position, progress: float) -> Iterator[Tensor]:
        batch, names, random = self._batch(position)
        sequences = [
            paired(self._tokenizer, self._context, self._asked[at].tolist(), self._passages[name].tolist())[0]
            for at, right in zip(batch, names, strict=True)
            for name in (right, *random.choice(self._wrong[at], NEGATIVES, len(self._wrong[at]) < NEGATIVES))
        ]
        logits = self._outputs(model, sequences).view(len(batch), -1)
        truth = functional.one_hot(torch.zeros(len(batch), dtype=torch.long), logits.shape[1]).to(logits)
        yield functional.cross_entropy(logits, truth) + functional.binary_cross_entropy_with_logits(
            logits, truth
        )
