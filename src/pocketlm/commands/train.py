"""`train`: from text files to a model folder."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from ..config.overrides import (
    build_run,
    given_settings,
    has_budget,
)
from ..config.training import RunConfig
from ..data.documents import Paths, as_paths
from ..data.records import Prompted
from ..data.stream import Source
from ..data.tokenizer import Tokenizer
from ..data.tokenizer_kinds import KINDS, make_tokenizer
from ..errors import PocketError
from ..formats.files import Tensors
from ..formats.reader import read_model
from ..formats.stored import StoredModel, with_context
from ..nn import Backbone
from ..nn.devices import choose_device
from ..nn.weights import backbone_of
from ..training import plan
from ..training.inherit import inherited_settings, resumed_settings
from ..training.loop import Trainer
from ..training.machine import Machine, check_memory, training_environment
from ..training.ranks import joined, restarted
from ..training.run_folder import RunFolder
from ..training.session import Session
from ..training.sources import RunText, run_text, should_stream

DEFAULT_SECONDS = 60.0

log = logging.getLogger(__name__)


def _planned(
    settings: dict[str, Any], machine: Machine, text: RunText, origin: StoredModel | None, context_given: bool
) -> tuple[Tokenizer, dict[str, Any]]:
    shortest, documents, count = 1, text.sample, machine.ranks.count
    if origin and isinstance(documents[0], Prompted) and not context_given and origin.config.stretches:
        settings = dict(settings)
        shortest = settings.pop("context")  # it grows to fit the records
    draft = plan.draft(settings)
    speed = count * plan.measure_speed(machine, draft.model.ternary) if draft.training.time else None
    planner = plan.Planner(settings, documents, speed, origin is not None, text.whole)
    tokenizer = (
        origin.tokenizer
        if origin
        else make_tokenizer(draft.training.tokenizer, documents, planner.vocab_size())
    )
    limit = planner.text_limit(tokenizer)
    planned = planner.settings(tokenizer, limit, text.tokenized(tokenizer, limit))
    planned["context"] = max(shortest, planned["context"])
    if "batch_size" not in settings:
        planned["batch_size"] = max(planned["batch_size"], count * draft.training.accumulate)
    return tokenizer, planned


def _check_shared(run: RunConfig, count: int) -> None:
    if count > 1 and (run.training.schedule != "windows" or run.training.cuda_graphs):
        raise PocketError("several processes take neither a trie nor cuda_graphs: leave that out, or use one")
    if count > 1 and run.training.batch_size < count * run.training.accumulate:
        raise PocketError(
            f"a step has {run.training.batch_size} rows, too few to share: "
            "lower accumulate, or use fewer processes"
        )


def _checkpoint(folder: RunFolder, resume: bool, overwrite: bool) -> tuple[Tensors, dict[str, Any]]:
    """Empty unless the run goes on. After a restart by `torchrun`, an unfinished one does unasked."""
    if restarted() and folder.is_unfinished():
        return folder.read_checkpoint()
    folder.check(resume, overwrite)
    return folder.read_checkpoint() if resume else ({}, {})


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
    source, folder = Source(as_paths(data), text_field, encoding), RunFolder(Path(out))
    with joined(choose_device(device)) as (ranks, torch_device), training_environment(threads):
        if "batch_size" in given:  # each process brings as many
            given["batch_size"] = plan.draft(given).training.batch_size * ranks.count
        tensors, saved = ranks.from_first(lambda: _checkpoint(folder, resume, overwrite))
        origin = None if saved or init is None else read_model(init)
        settings = (
            resumed_settings(saved, given)
            if saved
            else inherited_settings(origin, given)
            if origin
            else given
        )
        if not has_budget(settings):
            settings = settings | {"time": DEFAULT_SECONDS}
        draft = plan.draft(settings).training  # refuses bad settings before any work starts
        stream = bool(draft.stream) if saved else should_stream(source, draft)
        text = run_text(source, valid, draft, stream, progress and ranks.first)
        identity = {"data": text.fingerprint, "asked": saved["asked"] if saved else plan.asked(given)}
        if text.fingerprint != (saved["data"] if saved else ranks.from_first(lambda: text.fingerprint)):
            raise PocketError(
                f"the text differs from what {out} was trained on: give the same data, or use --init"
            )

        def prepared() -> tuple[str, bytes, dict[str, Any]]:
            if saved:
                found, chosen = read_model(folder.path).tokenizer, settings
            else:
                found, chosen = _planned(
                    settings | {"stream": stream}, machine, text, origin, "context" in given
                )
            return found.kind, found.to_bytes(), chosen

        machine = Machine.for_run(draft, torch_device, threads, ranks)
        kind, content, settings = ranks.from_first(prepared)
        vocabulary, run = KINDS[kind](content), build_run(settings)
        _check_shared(run, ranks.count)
        check_memory(run, machine)

        torch.manual_seed(run.training.seed)
        start = with_context(origin, run.model.context) if origin else None
        model = backbone_of(start, run.model) if start else Backbone(run.model)
        objective = text.tokenized(vocabulary, run.training.text_limit).objective(run, torch_device)
        trainer = Trainer(model, objective, run.training, machine)
        session = Session(folder, run, trainer, vocabulary, text.valid, identity)
        origin = start = None
        _announce(run, trainer, vocabulary)
        trainer.rehearse()
        with folder.locked() if ranks.first else nullcontext():
            if saved:
                session.restore(tensors, saved)
            elif ranks.first:
                folder.check(resume, overwrite)  # again: another run may have finished meanwhile
                folder.clear()
                session.save("running")
            result = session.run(progress) if ranks.first else session.follow()
        return ranks.from_first(lambda: result) | ({"rank": ranks.own} if ranks.count > 1 else {})
