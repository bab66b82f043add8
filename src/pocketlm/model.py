"""A trained model, ready to generate and to score."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from .data.records import Prompted
from .errors import PocketError
from .evaluation.rolling import Likelihood, RollingText
from .formats.reader import read_model
from .formats.stored import StoredModel, with_context, with_mixer_settings
from .runtime.engine import CompiledEngine, Engine, SteppedEngine
from .runtime.generation import Generation
from .runtime.sampling import Sampling
from .threads import checked_threads

log = logging.getLogger(__name__)


def _engine(stored: StoredModel, threads: int | None, device: str) -> Engine:
    uncompiled = stored.config.uncompiled
    if device in ("auto", "cpu") and not uncompiled and not stored.config.history:
        return CompiledEngine(stored, threads)
    if uncompiled:
        log.warning("Mixer %s has no compiled step, so this model runs in PyTorch.", uncompiled[0])
    from .nn.devices import choose_device
    from .nn.engine import TorchEngine
    from .nn.weights import backbone_of

    return SteppedEngine(stored, TorchEngine(backbone_of(stored).to(choose_device(device)), threads))


class Model:
    def __init__(self, stored: StoredModel, threads: int | None = None, device: str = "auto") -> None:
        if stored.config.head != "next_token":
            raise PocketError(f"{stored.path} has a head for {stored.config.head}: give a language model")
        self.config, self.tokenizer = stored.config, stored.tokenizer
        self.engine = _engine(stored, checked_threads(threads), device)

    def stream(self, prompt: str = "", *, stop: str | Sequence[str] = (), **sampling: Any) -> Generation:
        """The continuation in pieces. Takes max_tokens, temperature, top_k, top_p, seed, ignore_eos."""
        settings = Sampling.parse(sampling | {"stop": [stop] if isinstance(stop, str) else stop})
        return Generation(self.engine, self.tokenizer, self.config, prompt, settings)

    def generate(self, prompt: str = "", **sampling: Any) -> str:
        """The continuation, without the prompt. It takes the keywords of `stream`."""
        return "".join(self.stream(prompt, **sampling))

    def windows(self, documents: list[str], fixed: bool = False) -> RollingText:
        return RollingText(documents, self.tokenizer, self.config.context, self.config.history, fixed)

    def likelihood(
        self, documents: list[str], advance: Callable[[float], None] | None = None, fixed_window: bool = False
    ) -> Likelihood:
        text = self.windows(documents, fixed_window)
        if fixed_window and not text.tokens:
            raise PocketError(
                f"no document passes the context of {self.config.context}: leave out --fixed-window"
            )
        return text.likelihood(self.engine, advance)

    def score_continuations(self, context: str, continuations: Sequence[str]) -> list[float]:
        """The natural logarithm of each one's probability after the context, which is read once."""
        if isinstance(continuations, str) or not all(isinstance(text, str) for text in continuations):
            raise PocketError("continuations must be a list of strings: give one, even for a single text")
        text = self.windows([Prompted(context, continuation) for continuation in continuations])
        return (0 - text.by_document(self.engine)[:, 0]).tolist()

    def score(self, text: str) -> float:
        """The natural logarithm of the text's probability, by the rolling protocol."""
        return -self.likelihood([text]).nats


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    device: str = "auto",
    stepping: str | None = None,
    context: int | None = None,
    search: str | None = None,
) -> Model:
    """Open a folder, a packed file or a Hugging Face model. It runs on the CPU unless a GPU is named."""
    stored = read_model(path)
    if stepping:
        if stored.config.mixer_settings.get("gamma", {}).get("variant") != "enhanced":
            raise PocketError(f"{stored.path} has no enhanced gamma mixer: leave out --stepping")
        stored = with_mixer_settings(stored, "gamma", stepping=stepping)
    if search:
        if "h4" not in stored.config.mixer:
            raise PocketError(f"{stored.path} has no h4 mixer: leave out --search")
        stored = with_mixer_settings(stored, "h4", search=search)
    return Model(stored if context is None else with_context(stored, context), threads, device)
