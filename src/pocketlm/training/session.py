"""Everything around the steps of a language-model run: logging, validation, checkpoints and Ctrl-C."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from ..config.overrides import run_settings
from ..config.training import RunConfig
from ..data.tokenizer import Tokenizer
from ..data.trie import MAX_DEPTH
from ..errors import DivergedError
from ..evaluation.rolling import RollingText
from ..formats.files import Tensors
from ..formats.folder import save_folder
from ..nn.engine import TorchEngine
from ..nn.weights import to_arrays
from ..progress import progress_bar
from .loop import Trainer
from .run_folder import RunFolder

_LOG_ROWS, _VALIDATIONS = 200, 8  # in a whole run
_BEST = "best."

log = logging.getLogger(__name__)


@contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only asks to stop, so that the step in flight ends whole."""
    asked = threading.Event()
    before: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def ask(*_: Any) -> None:
        asked.set()
        restore()

    if threading.current_thread() is threading.main_thread():
        before.update({number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM)})
    try:
        yield asked
    finally:
        restore()


@dataclass
class _Best:
    bits_per_byte: float = math.inf
    step: int = 0
    weights: Tensors = field(default_factory=dict)


class Session:
    def __init__(
        self,
        folder: RunFolder,
        run: RunConfig,
        trainer: Trainer,
        tokenizer: Tokenizer,
        valid: list[str],
        identity: dict[str, Any],
    ) -> None:
        self._folder, self._run, self._trainer, self._tokenizer = folder, run, trainer, tokenizer
        self._cut = partial(RollingText, valid, tokenizer, run.model.context)
        self._valid = self._cut(run.model.history)
        self._identity = {"settings": run_settings(run)} | identity
        self._best, self._ranks = _Best(), trainer.machine.ranks

    def restore(self, tensors: Tensors, record: dict[str, Any]) -> None:
        self._folder.restore(self._trainer, tensors, record, self._ranks.first)
        if record["best"]:
            bits_per_byte, step = record["best"]
            self._best = _Best(
                bits_per_byte, step, {name.removeprefix(_BEST): value for name, value in tensors.items()}
            )

    def _weights(self) -> Tensors:
        return to_arrays(self._trainer.model.state_dict())

    def save(self, status: str) -> None:
        weights, best = self._weights(), self._best
        if not all(np.isfinite(value).all() for value in weights.values()):
            raise DivergedError(
                f"weights were not finite at step {self._trainer.position.steps}; lower learning_rate"
            )
        save_folder(self._folder.path, self._run.model, self._tokenizer, weights)
        kept = {_BEST + name: value for name, value in best.weights.items()}
        score = [best.bits_per_byte, best.step] if kept else None
        self._folder.write_checkpoint(self._trainer, kept, best=score, **self._identity)
        self._folder.write_record(status=status, **self._identity)

    def _validate(self) -> dict[str, float]:
        position = self._trainer.position
        scores = self._valid.likelihood(TorchEngine(self._trainer.model)).summary()
        if not math.isfinite(scores["loss"]):
            raise DivergedError(
                f"the validation loss became {scores['loss']} at step {position.steps}; lower learning_rate"
            )
        self._folder.log(
            step=position.steps, seconds=position.seconds, valid_bits_per_byte=scores["bits_per_byte"]
        )
        return scores

    def _note_if_best(self, bits_per_byte: float) -> None:
        if self._run.training.keep_best and bits_per_byte < self._best.bits_per_byte:
            copies = {name: value.copy() for name, value in self._weights().items()}
            self._best = _Best(bits_per_byte, self._trainer.position.steps, copies)

    def _train(self, shown: bool) -> None:
        trainer, saved_at, losses = self._trainer, time.monotonic(), []
        before = trainer.progress()
        smoothed = None
        validated_at = trainer.position.seconds
        validation_cost = 0.0
        with _deferred_stop() as stop, progress_bar("Training", shown, before) as update:
            for position in trainer.steps():
                progress, rate = trainer.progress(), position.tokens / position.seconds
                losses.append(position.loss)
                smoothed = position.loss if smoothed is None else 0.9 * smoothed + 0.1 * position.loss
                update(progress, f"loss {smoothed:.3f}  {rate:,.0f} tokens/s")
                if int(progress * _LOG_ROWS) > int(before * _LOG_ROWS):
                    row = {"step": position.steps, "seconds": position.seconds, "tokens": position.tokens}
                    self._folder.log(
                        **row, loss=sum(losses) / len(losses), learning_rate=trainer.learning_rate()
                    )
                    losses = []
                # Until the text repeats there is no overfitting to watch for, only a curve to draw.
                repeating = trainer.epochs() > 1
                affordable = position.seconds - validated_at > max(10.0, 50 * validation_cost)
                if int(before * _VALIDATIONS) < int(progress * _VALIDATIONS) < _VALIDATIONS and (
                    affordable or (repeating and self._run.training.keep_best)
                ):
                    started = time.monotonic()
                    self._note_if_best(self._validate()["bits_per_byte"])
                    validated_at, validation_cost = position.seconds, time.monotonic() - started
                if self._ranks.summed([stop.is_set()])[0]:
                    self.save("interrupted")
                    raise KeyboardInterrupt(
                        f"Saved step {position.steps}; add --resume to the same command to go on."
                    )
                if time.monotonic() - saved_at > self._run.training.checkpoint_seconds:
                    self.save("running")
                    saved_at = time.monotonic()
                before = progress

    def follow(self) -> dict[str, Any]:
        """What every process but the first does instead of `run`."""
        with _deferred_stop() as stop:
            for _ in self._trainer.steps():
                if self._ranks.summed([stop.is_set()])[0]:
                    raise KeyboardInterrupt
        return {}

    def _perplexities(self, rolling: dict[str, float]) -> dict[str, float]:
        """The protocols of research on tries, which cost too much at a long context."""
        model = self._run.model
        if model.context > MAX_DEPTH or (self._run.training.split, self._run.training.schedule) == (
            "spread",
            "windows",
        ):
            return {}
        texts = {"fixed_window_byte_perplexity": self._cut(model.history, fixed=True)}
        texts |= {"byte_perplexity_carrying_nothing": self._cut()} if model.history else {}
        engine = TorchEngine(self._trainer.model, fused=self._trainer.machine.fused)
        others = {
            name: text.likelihood(engine).summary()["byte_perplexity"]
            for name, text in texts.items()
            if text.tokens
        }
        return {"byte_perplexity": rolling["byte_perplexity"]} | others

    def run(self, shown: bool) -> dict[str, Any]:
        trainer, position = self._trainer, self._trainer.position
        if trainer.finished():
            log.warning("This run has spent its budget; to go on, give a larger total --time or --steps.")
        try:
            self._train(shown)
            self.save("running")
            scores, kept_step = self._validate(), position.steps
        except DivergedError as error:
            self._folder.write_record(status="diverged", reason=str(error), **self._identity)
            remedy = "the last good checkpoint is kept, so add --overwrite to start again"
            raise DivergedError(f"training diverged: {error}; {remedy}") from None
        if self._best.bits_per_byte < scores["bits_per_byte"]:
            trainer.model.load_state_dict(
                {name: torch.from_numpy(value) for name, value in self._best.weights.items()}
            )
            save_folder(self._folder.path, self._run.model, self._tokenizer, self._best.weights)
            scores, kept_step = self._valid.likelihood(TorchEngine(trainer.model)).summary(), self._best.step
        if trainer.epochs() >= (self._run.training.max_epochs or math.inf):
            log.info(
                "Stopped after %.0f passes over the text (max_epochs): more text would help.",
                trainer.epochs(),
            )
        if scores["loss"] > 0.999 * math.log(len(self._tokenizer)):
            log.warning("The model is no better than chance: train for longer, or lower learning_rate.")
        result = {
            "out": str(self._folder.path),
            **trainer.summary(),
            "kept_step": kept_step,
            "epochs": trainer.epochs(),
            "bits_per_byte": scores["bits_per_byte"],
            "valid_loss": scores["loss"],
            "valid_bytes": scores["bytes"],
            **self._perplexities(scores),
        }
        self._folder.write_record(status="finished", result=result, **self._identity)
        return result
