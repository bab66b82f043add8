"""`train_stage`: our own embedder, reranker or reader, from questions and their passages."""

import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..config.model import ModelConfig
from ..config.overrides import build_run, given_settings, has_budget, over_defaults, run_settings
from ..config.retrieval import NONE, STAGES
from ..config.training import RunConfig
from ..data.documents import Paths
from ..data.tokenizer_kinds import make_tokenizer
from ..errors import PocketError
from ..formats.folder import save_folder
from ..formats.reader import read_model
from ..formats.stored import StoredModel, with_context
from ..nn import Backbone
from ..nn.devices import choose_device
from ..nn.weights import backbone_of, to_arrays
from ..progress import progress_bar
from ..retrieval.collections import Collection, read_collection
from ..retrieval.evaluation import indexed, measure, ranking
from ..retrieval.objectives import Contrastive, HardNegatives
from ..retrieval.own import reader_prompt
from ..tasks.catalogue import refuse_text_settings
from ..training.inherit import inherited_settings
from ..training.loop import Objective, Trainer
from ..training.machine import Machine, check_memory, training_environment
from ..training.run_folder import RunFolder
from .train import DEFAULT_SECONDS, train

_SHAPE = {"width": 128, "layers": 2, "vocab_size": 4096, "context": 192}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "embedder": {"mixer": "conv,h4", "batch_size": 32, "learning_rate": 0.004, "adam_rate_scale": 5.0},
    "reranker": {"mixer": "conv,attention", "batch_size": 8, "learning_rate": 0.002},
}
_KEYWORDS = dict.fromkeys(STAGES, NONE)
_HARDEST, _HELD_OUT, _CHECKED = 10, 0.1, 500
_SHORTEST_CONTEXT = 16


def _wrong_passages(pairs: Collection) -> list[list[str]]:
    """Those that BM25 likes best, or any if it likes too few."""
    spare = list(pairs.passages)[: 2 * _HARDEST]
    with indexed(pairs, _KEYWORDS) as index:
        found = [[*ranking(index, question, _HARDEST), *spare] for question in pairs.questions]
    wrong = [
        [name for name in dict.fromkeys(names) if name not in question.relevant][:_HARDEST]
        for names, question in zip(found, pairs.questions, strict=True)
    ]
    if not all(wrong):
        raise PocketError("every passage is relevant to some one question, so there is no negative: add more")
    return wrong


def _train_reader(parts: tuple[Collection, Collection], out: Path, **options: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "train.jsonl"), Path(folder, "valid.jsonl")
        for path, part in zip(paths, parts, strict=True):
            records = [
                {
                    "prompt": reader_prompt(text, part.passages[min(relevant)].text),
                    "completion": f" {answers[0]}",
                }
                for text, relevant, answers in part.questions
                if answers
            ]
            if not records:
                raise PocketError("a reader learns from answers, and too few questions have one: add some")
            path.write_text("\n".join(map(json.dumps, records)))
        return train(paths[0], out, valid=paths[1], **options)


def _run(stage: str, given: dict[str, Any], origin: StoredModel | None, spheres: int) -> RunConfig:
    refuse_text_settings(dict.fromkeys(given.keys() - {"vocab_size", "context", "tokenizer"}))
    defaults = _SHAPE | _DEFAULTS[stage] | {"warmup": 0.05}
    if origin:
        given = inherited_settings(origin, {"context": min(origin.config.context, 256)} | given)
    run = build_run(over_defaults(defaults | ({} if has_budget(given) else {"time": DEFAULT_SECONDS}), given))
    if run.model.context < _SHORTEST_CONTEXT:
        raise PocketError(f"context is {run.model.context}: a {stage} needs {_SHORTEST_CONTEXT} or more")
    embedding = {"head": "embedding", "outputs": 4 * spheres, "spheres": spheres}
    head = embedding if stage == "embedder" else {"head": "class", "outputs": 1}
    model = ModelConfig.parse(run.model.model_dump() | head | {"pooling": "mean"})
    return RunConfig(model=model, training=run.training)


def train_stage(
    stage: str,
    data: Paths,
    out: str | os.PathLike[str],
    *,
    init: str | os.PathLike[str] | None = None,
    time: float | None = None,
    steps: int | None = None,
    mixer: str | Sequence[str] | None = None,
    ternary: bool | None = None,
    spheres: int = 32,
    temperature: float = 0.1,
    set: Mapping[str, Any] | None = None,
    seed: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """A tenth of the passages is held out with its questions, and the result is measured on those."""
    if stage not in STAGES:
        raise PocketError(f"unknown stage {stage!r}: choose from {', '.join(STAGES)}")
    if not 0 < temperature < math.inf or not 1 <= spheres <= 1024:
        raise PocketError("give a temperature above 0, and 1 to 1024 spheres")
    given = given_settings(None, set, time=time, steps=steps, mixer=mixer, ternary=ternary, seed=seed)
    folder = RunFolder(Path(out))
    folder.check(False, overwrite, resumable=False)
    collection = read_collection(data, "train")
    collection.questions = [
        q for q in collection.questions if q.relevant.keys() <= collection.passages.keys()
    ]
    pairs, held = collection.split(_HELD_OUT)
    if len(pairs.passages) < 2 or not pairs.questions:
        raise PocketError("training needs questions about three passages or more: add some")
    if stage == "reader":
        options = {"threads": threads, "device": device, "overwrite": overwrite, "progress": progress}
        return _train_reader((pairs, held), folder.path, init=init, set=given, **options)
    origin = None if init is None else read_model(init)
    run = _run(stage, given, origin, spheres)
    texts = [*(passage.text for passage in pairs.passages.values()), *(q.text for q in pairs.questions)]
    tokenizer = (
        origin.tokenizer if origin else make_tokenizer(run.training.tokenizer, texts, run.model.vocab_size)
    )
    run = run.model_copy(update={"model": run.model.model_copy(update={"vocab_size": len(tokenizer)})})
    with training_environment(threads), folder.locked():
        machine = Machine.for_run(run.training, choose_device(device), threads)
        check_memory(run, machine)
        torch.manual_seed(run.training.seed)
        model = Backbone(run.model)
        if origin:
            weights = backbone_of(with_context(origin, run.model.context)).state_dict()
            model.load_state_dict(
                {k: v for k, v in weights.items() if not k.startswith("head.")}, strict=False
            )
        if stage == "embedder":
            objective: Objective = Contrastive(pairs, tokenizer, run, machine.device, temperature)
        else:
            objective = HardNegatives(pairs, tokenizer, run, machine.device, _wrong_passages(pairs))
        trainer = Trainer(model, objective, run.training, machine)
        trainer.rehearse()
        with progress_bar("Training", progress) as update:
            for position in trainer.steps():
                update(trainer.progress(), position.note)
        folder.clear()
        save_folder(folder.path, run.model, tokenizer, to_arrays(model.state_dict()))
        # The stage by itself: an embedder ranks all held-out passages, and a reranker BM25's first five.
        alone = {"embedder_weight": 1, "rerank_depth": 5, "rerank_margin": 1, "reranker_weight": 1000}
        with indexed(held, _KEYWORDS | alone | {stage: str(folder.path)}, threads) as index:
            scores = measure(index, held.some_questions(_CHECKED))
        result = {"out": str(folder.path), **trainer.summary(), "held_out_passages": len(held.passages)}
        result |= {key: scores[key] for key in ("recall_at_1", "recall_at_5", "mrr")}
        folder.write_record(status="finished", result=result, settings=run_settings(run))
    return result
