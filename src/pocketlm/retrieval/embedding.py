"""An index's embedder and the code of its vectors. Both are loaded only when a text needs them."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..config.retrieval import SearchSettings
from ..errors import PocketError
from .stages import Embedder, open_stage

if TYPE_CHECKING:
    from .vectors import Int8Vectors

# The index keeps this sentence's vector, to notice a model that has changed under the same name.
_PROBE = "Seven boats left the harbour before the storm."
_SAME = 0.98


class Embedding:
    def __init__(
        self, settings: SearchSettings, header: dict[str, Any], path: Path, threads: int | None
    ) -> None:
        self._settings, self._header, self._path, self._threads = settings, header, path, threads

    @cached_property
    def embedder(self) -> Embedder:
        name = str(self._settings.model_of("embedder"))
        embedder = open_stage(Embedder, name, self._threads, self._settings.precision == "int8")
        probe = embedder.embed([_PROBE])[0]
        known = self._header["probe"] = self._header["probe"] or probe.tolist()
        if {len(known), len(self._header["centre"] or known)} != {len(probe)} or not probe @ known > _SAME:
            raise PocketError(
                f"{name} is not the model that {self._path.parent} was built with: "
                "index again with --overwrite"
            )
        return embedder

    @cached_property
    def vectors(self) -> "Int8Vectors":
        from .vectors import KINDS  # keyword search need not load the kernels' compiler

        return KINDS[self._settings.vectors](np.array(self._header["centre"]))

    def codes(self, passages: Sequence[str]) -> np.ndarray:
        from .vectors import centre_of

        vectors = self.embedder.embed([self._settings.passage_prefix + text for text in passages])
        self._header["centre"] = self._header["centre"] or centre_of(vectors).tolist()
        return self.vectors.encode(vectors)

    def cosines(self, query: str) -> np.ndarray:
        """With the codes that `vectors` has loaded."""
        return self.vectors.cosines(
            self.embedder.embed([self._settings.query_prefix + query], queries=True)[0]
        )
