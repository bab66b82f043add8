"""Any pocketlm model in lm-evaluation-harness. Importing this registers the model `pocketlm`."""

import os
from collections.abc import Callable
from typing import Any

import lm_eval.models  # noqa: F401 - it loads the built-in names only into an empty registry
import numpy as np
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from ..evaluation.rolling import RollingText
from ..model import Model, load
from ..progress import progress_bar


@register_model("pocketlm")
class PocketLM(LM):
    def __init__(
        self,
        pretrained: str | os.PathLike[str] | Model,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: str | None = None,
        progress: bool = False,
        **options: Any,
    ) -> None:
        """Batches are chosen for it. `options` are those of `pocketlm.load`."""
        super().__init__()
        known = isinstance(pretrained, Model)
        self._model: Any = pretrained if known else load(pretrained, device=device or "auto", **options)  # type: ignore[arg-type]
        self._progress = progress

    def _scored(self, score: Callable[[Callable[[float], None]], np.ndarray]) -> np.ndarray:
        with progress_bar("Scoring", self._progress) as update:
            return score(lambda share: update(share, ""))

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """As the harness's own backends do, it tokenizes the joined text and cuts at the context's length."""
        tokenizer, config = self._model.tokenizer, self._model.config
        contexts = [request.args[0].rstrip() for request in requests]
        distinct = list(dict.fromkeys(contexts))
        encoded = dict(zip(distinct, tokenizer.encode_all(distinct), strict=True))
        wholes = tokenizer.encode_all(["".join(request.args) for request in requests])
        parts = [
            (tokenizer.opened(encoded[context]), whole[len(encoded[context]) :])
            for context, whole in zip(contexts, wholes, strict=True)
        ]
        text = RollingText.of_parts(parts, config.context, config.history)
        sums = self._scored(lambda advance: text.by_document(self._model.engine, advance))
        return [
            (-nats, hits == len(ids)) for (nats, hits), (_, ids) in zip(sums.tolist(), parts, strict=True)
        ]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        text = self._model.windows([request.args[0] for request in requests])
        return (-self._scored(lambda advance: text.by_document(self._model.engine, advance))[:, 0]).tolist()

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts = []
        with progress_bar("Generating", self._progress) as update:
            for number, request in enumerate(requests):
                prompt, asked = request.args[0], normalize_gen_kwargs(request.args[1])
                sampling = {"temperature": float(asked.get("do_sample", False))}
                sampling |= {key: asked[key] for key in ("temperature", "top_k", "top_p") if key in asked}
                stops, most = [stop for stop in asked["until"] if stop], asked["max_gen_toks"]
                texts.append(
                    self._model.generate(prompt, stop=stops, max_tokens=most, seed=number, **sampling)
                )
                update(len(texts) / len(requests), "")
        return texts
