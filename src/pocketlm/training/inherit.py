"""The settings of a run that goes on from a checkpoint, or starts from another model."""

import logging
from typing import Any

from ..config.overrides import BUDGETS, changed_by, layered, model_settings
from ..errors import PocketError
from ..formats.stored import StoredModel

_FREE_ON_RESUME = {
    *BUDGETS,
    "max_epochs",
    "text_limit",
    "checkpoint_seconds",
    "kernels",
    "compile",
    "precision",
    "accumulate",
    "cuda_graphs",
}
_FREE_ON_INIT = {"context", "dropout", "ternary"}
# Its long context would not fit in a laptop's memory, and its embeddings are worth keeping.
_PRETRAINED_CONTEXT, _FOR_PRETRAINED = 512, {"adam_rate_scale": 0.05, "token_dropout": 0.0}

log = logging.getLogger(__name__)


def _refuse_changes(base: dict[str, Any], given: dict[str, Any], free: set[str], remedy: str) -> None:
    for key, value in changed_by(base, given).items():
        if key not in free:
            raise PocketError(
                f"setting {key} is {value!r} here but {base[key]!r} in the saved model: {remedy}"
            )


def resumed_settings(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The saved settings, with only those replaced that leave the run the same run."""
    # These two may have been cut down to what the text allows, so they can differ from the same command's.
    repeated = {
        key for key in ("vocab_size", "context") if key in given and given[key] == saved["asked"].get(key)
    }
    given = {key: value for key, value in given.items() if key not in repeated}
    _refuse_changes(
        saved["settings"], given, _FREE_ON_RESUME, "leave it out, or start a new run in another --out"
    )
    changes = {key: given[key] for key in _FREE_ON_RESUME & set(given)}
    if any(changes[key] != saved["settings"].get(key) for key in BUDGETS if key in changes):
        changes = {"text_limit": saved["asked"].get("text_limit")} | changes  # it was cut to the old budget
    return layered(saved["settings"], changes)


def inherited_settings(origin: StoredModel, given: dict[str, Any]) -> dict[str, Any]:
    base = model_settings(origin.config) | {"tokenizer": origin.tokenizer.kind}
    free = _FREE_ON_INIT - (set() if origin.config.stretches else {"context"})
    _refuse_changes(base, given, free, "--init keeps a model's shape and tokenizer, so leave it out")
    inherited = {key: value for key, value in base.items() if key != "dropout"}
    if origin.tokenizer.kind == "imported":
        inherited |= _FOR_PRETRAINED | {"context": min(origin.config.context, _PRETRAINED_CONTEXT)}
        if given.get("ternary") and not origin.config.ternary:
            log.warning("Rounding to ternary wrecks a pretrained model; expect to train it almost anew.")
    return inherited | given
