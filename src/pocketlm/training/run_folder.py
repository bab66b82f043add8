"""The folder of a run: the model, its settings, its log, and the checkpoint that resumes it."""

import dataclasses
import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from ..errors import PocketError
from ..formats.files import (
    Tensors,
    damaged,
    json_bytes,
    parse_record,
    read_bytes,
    read_tensors,
    unwritable,
    write_atomically,
    write_tensors,
)
from ..formats.folder import MODEL_FILES, RUN_FORMAT, RUN_RECORD, RUN_VERSION
from ..formats.locks import held
from ..nn.weights import to_arrays
from .loop import Position, Trainer

FORMAT, VERSION = "pocketlm checkpoint", 1
CHECKPOINT, METRICS = "checkpoint.safetensors", "metrics.jsonl"
_FILES = sorted({*MODEL_FILES, CHECKPOINT, RUN_RECORD, METRICS})


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def existing_files(self) -> list[str]:
        return [name for name in _FILES if (self.path / name).exists()]

    def check(self, resume: bool, overwrite: bool, resumable: bool = True) -> None:
        if resume and overwrite:
            raise PocketError("--resume continues a run and --overwrite replaces it: give one")
        if self.path.exists() and not self.path.is_dir():
            raise PocketError(f"{self.path} is a file: give a folder for --out")
        if resume and not (self.path / CHECKPOINT).exists():
            raise PocketError(
                f"{self.path} has no checkpoint to resume: check the path, or leave out --resume"
            )
        if (found := self.existing_files()) and not (resume or overwrite):
            options = "--resume or --overwrite" if resumable and CHECKPOINT in found else "--overwrite"
            raise PocketError(f"{self.path} already holds {found[0]}: choose another --out, or add {options}")

    def is_unfinished(self) -> bool:
        if not all((self.path / name).exists() for name in (CHECKPOINT, RUN_RECORD)):
            return False
        record = parse_record(
            read_bytes(self.path / RUN_RECORD), self.path / RUN_RECORD, RUN_FORMAT, RUN_VERSION
        )
        return record.get("status") in ("running", "interrupted")

    def locked(self) -> AbstractContextManager[None]:
        return held(self.path / ".lock")

    def clear(self) -> None:
        for name in self.existing_files():
            (self.path / name).unlink()

    def log(self, **row: Any) -> None:
        try:
            with (self.path / METRICS).open("a") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise unwritable(self.path / METRICS, error) from None

    def write_record(self, **record: Any) -> None:
        write_atomically(
            self.path / RUN_RECORD, json_bytes({"format": RUN_FORMAT, "format_version": RUN_VERSION} | record)
        )

    def write_checkpoint(self, trainer: Trainer, extra: Tensors, **record: Any) -> None:
        """One file holds all that resuming needs, so a kill cannot leave its parts out of step."""
        logged = (self.path / METRICS).stat().st_size if (self.path / METRICS).exists() else 0
        header = {
            "format": FORMAT,
            "format_version": VERSION,
            "position": dataclasses.asdict(trainer.position),
        }
        write_tensors(
            self.path / CHECKPOINT, to_arrays(trainer.state()) | extra, header | {"logged": logged} | record
        )

    def read_checkpoint(self) -> tuple[Tensors, dict[str, Any]]:
        return read_tensors(self.path / CHECKPOINT, FORMAT, VERSION)

    def restore(self, trainer: Trainer, tensors: Tensors, record: dict[str, Any], writes: bool) -> None:
        """Move the trainer's part out of `tensors`, and drop log rows from after the checkpoint."""
        for name, live in trainer.state().items():
            if name not in tensors or tensors[name].shape != live.shape:
                raise damaged(self.path / CHECKPOINT, f"it has no tensor {name} of shape {list(live.shape)}")
            live.copy_(torch.from_numpy(tensors.pop(name)))
        trainer.position = Position(**record["position"])
        if writes:
            with (self.path / METRICS).open("a") as file:
                file.truncate(min(record["logged"], file.tell()))
