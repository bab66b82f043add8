"""`train`: from text files to a model folder."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..config.overrides import (
    BUDGETS,
    build_run,
    changed_by,
    given_settings,
    has_budget,
    layered,
    model_settings,
)
from ..config.training import RunConfig
from ..data.corpus import read_corpus
from ..data.documents import Paths
from ..data.records import Prompted
from ..data.tokenizer import Tokenizer
from ..data.tokenizer_kinds import make_tokenizer
from ..errors import PocketError
from ..formats.files import Tensors
from ..formats.reader import read_model
from ..formats.stored import StoredModel, with_context
from ..nn import Backbone
from ..nn.devices import choose_device
from ..nn.weights import load_weights
from ..training import plan
from ..training.loop import Trainer
from ..training.machine import Machine, check_memory, training_environment
from ..training.run_folder import RunFolder
from ..training.session import Session
from ..training.training_text import TrainingText

DEFAULT_SECONDS = 60.0
_FREE_ON_RESUME = {
    *BUDGETS,
    "max_epochs",
    "text_limit",
    "checkpoint_seconds",
    "kernels",
    "compile",
    "precision",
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


def _resumed_settings(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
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
    return inherited | given


def _planned(
    settings: dict[str, Any],
    machine: Machine,
    documents: list[str],
    origin: StoredModel | None,
    context_given: bool,
) -> tuple[Tokenizer, TrainingText, RunConfig]:
    shortest = 1
    if origin and isinstance(documents[0], Prompted) and not context_given and origin.config.stretches:
        settings = dict(settings)
        shortest = settings.pop("context")  # it grows to fit the records
    draft = plan.draft(settings)
    speed = plan.measure_speed(machine, draft.model.ternary) if draft.training.time else None
    planner = plan.Planner(settings, documents, speed, fine_tuning=origin is not None)
    tokenizer = (
        origin.tokenizer
        if origin
        else make_tokenizer(draft.training.tokenizer, documents, planner.vocab_size())
    )
    limit = planner.text_limit(tokenizer)
    text = TrainingText(documents, tokenizer, limit)
    planned = planner.settings(tokenizer, limit, text)
    return tokenizer, text, build_run(planned | {"context": max(shortest, planned["context"])})


def _announce(run: RunConfig, trainer: Trainer, tokenizer: Tokenizer) -> None:
    model = run.model
    log.info(
        "%s %s parameters in %d layers (%s) of width %d; %d %s tokens; batches of %d x %d; %s.",
        f"{trainer.model.parameter_count():,}",
        "mostly ternary" if model.ternary else "float",
        model.layers,
        ", ".join(model.mixer),
        model.width,
        len(tokenizer),
        tokenizer.kind,
        run.training.batch_size,
        model.context,
        trainer.machine.name,
    )
    if run.training.text_limit:
        log.info(
            "Training on an even sample of up to %s characters (text_limit).", f"{run.training.text_limit:,}"
        )


def train(
    data: Paths,
    out: str | os.PathLike[str],
    *,
    valid: Paths | None = None,
    time: float | None = None,
    steps: int | None = None,
    preset: str | None = None,
    mixer: str | Sequence[str] | None = None,
    ternary: bool | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    context: int | None = None,
    config: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    seed: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    resume: bool = False,
    init: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    text_field: str = "text",
    encoding: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Train a language model. Settings apply in this order: preset, config file, `set`, named arguments."""
    flags = {"time": time, "steps": steps, "preset": preset, "mixer": mixer, "ternary": ternary, "seed": seed}
    given = given_settings(
        config, set, **flags, context=context, tokenizer=tokenizer and os.fspath(tokenizer)
    )
    folder, torch_device = RunFolder(Path(out)), choose_device(device)
    folder.check(resume, overwrite)

    tensors: Tensors = {}
    origin, saved, settings = None, None, given
    if resume:
        tensors, saved = folder.read_checkpoint()
        origin = read_model(folder.path)
        settings = _resumed_settings(saved, given)
    elif init is not None:
        origin = read_model(init)
        settings = inherited_settings(origin, given)
    if not has_budget(settings):
        settings = settings | {"time": DEFAULT_SECONDS}
    draft = plan.draft(settings)  # refuses bad settings before any work starts

    corpus = read_corpus(
        data, valid, draft.training.valid_fraction, draft.training.split, text_field, encoding
    )
    identity = {"data": corpus.fingerprint(), "asked": saved["asked"] if saved else plan.asked(given)}
    if saved and saved["data"] != identity["data"]:
        raise PocketError(
            f"the text differs from what {out} was trained on: give the same data, or use --init"
        )

    with training_environment(threads):
        machine = Machine.for_run(draft.training, torch_device, threads)
        if origin and saved:
            vocabulary, run = origin.tokenizer, build_run(settings)
            text = TrainingText(corpus.train, vocabulary, run.training.text_limit)
        else:
            vocabulary, text, run = _planned(settings, machine, corpus.train, origin, "context" in given)
        check_memory(run, machine)

        torch.manual_seed(run.training.seed)
        model = Backbone(run.model)
        if origin and not saved:
            load_weights(model, with_context(origin, run.model.context))
        trainer = Trainer(model, text.objective(run, torch_device), run.training, machine)
        session = Session(folder, run, trainer, vocabulary, corpus.valid, identity)
        _announce(run, trainer, vocabulary)
        del origin
        trainer.rehearse()
        with folder.locked():
            if saved:
                session.restore(tensors, saved)
            else:
                folder.check(resume, overwrite)  # again: another run may have finished meanwhile
                folder.clear()
                session.save("running")
            return session.run(progress)
