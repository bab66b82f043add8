"""An experiment's folder: its header, its plan, and its runs, which are written once and never changed."""

import datetime
import hashlib
import json
import re
import shutil
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..config.overrides import read_settings
from ..errors import PocketError
from ..formats.files import json_bytes, parse_record, read_bytes, write_atomically
from .header import Header

HEADER, PLAN, RESULT = "experiment.toml", "plan.json", "result.json"
VERSION = 1
Record = dict[str, Any]


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def as_stored(value: Any) -> Any:
    """What `value` reads back as, so that the two can be compared."""
    return json.loads(json.dumps(value, default=str))


def slug(name: str) -> str:
    """A file name that is safe everywhere, and differs for different names even where case does not count."""
    plain = re.sub(r"[^a-z0-9_.]+", "-", name.lower())[:48].strip("-.")
    return (
        plain
        if plain == name
        else f"{plain}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}".lstrip("-")
    )


def _checksum(record: Record) -> str:
    return f"{zlib.crc32(json.dumps(record).encode()):08x}"


def write_sealed(path: Path, kind: str, record: Mapping[str, Any]) -> Record:
    stored = as_stored(dict(record))
    header = {"format": f"pocketlm {kind}", "format_version": VERSION, "crc32": _checksum(stored)}
    write_atomically(path, json_bytes(header | stored))
    return stored


def read_sealed(path: Path, kind: str) -> Record:
    whole = parse_record(read_bytes(path), path, f"pocketlm {kind}", VERSION)
    record = {key: value for key, value in whole.items() if key not in ("format", "format_version", "crc32")}
    if whole.get("crc32") != _checksum(record):
        remedy = (
            "delete its folder to run it again" if path.name == RESULT else "start again in another folder"
        )
        raise PocketError(f"{path} was changed after it was written: restore it, or {remedy}")
    return record


def first_difference(saved: Any, asked: Any, place: str = "") -> str | None:
    if isinstance(saved, dict) and isinstance(asked, dict):
        keys = dict.fromkeys([*saved, *asked])
        found = (first_difference(saved.get(key), asked.get(key), f"{place} {key}") for key in keys)
        return next(filter(None, found), None)
    return None if saved == asked else f"{place.strip()} is {saved!r} there and {asked!r} here"


class Experiment:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise PocketError(f"{path} is a file: give a folder")
        self.path = path

    def header(self) -> Header:
        path = self.path / HEADER
        return Header.from_file(read_settings(path), path) if path.exists() else Header()

    def plan(self) -> Record | None:
        return read_sealed(self.path / PLAN, "plan") if (self.path / PLAN).exists() else None

    def plan_for(self, kind: str, asked: Record | None) -> Record | None:
        """The plan so far, if it is for the same experiment."""
        plan = self.plan()
        if plan is None:
            return None
        if plan["kind"] != kind:
            raise PocketError(f"{self.path} holds a {plan['kind']}, not a {kind}: choose another folder")
        if asked is not None and (difference := first_difference(plan["asked"], as_stored(asked))):
            raise PocketError(
                f"{self.path} holds another {kind} ({difference}): repeat it as it was, or change --out"
            )
        return plan

    def check_data(self, plan: Record, fingerprint: str) -> None:
        if plan["fingerprint"] != fingerprint:
            raise PocketError(
                f"the data differs from what {self.path} ran on: restore it, or choose another --out"
            )

    def write_plan(self, plan: Record, header: Header) -> Record:
        if not (self.path / HEADER).exists():
            write_atomically(self.path / HEADER, header.to_bytes())
        return write_sealed(self.path / PLAN, "plan", {"opened": now()} | plan)

    def runs(self) -> list[Record]:
        paths = (self.path / "runs").glob(f"[!.]*/{RESULT}")
        return sorted((read_sealed(path, "lab run") for path in paths), key=lambda run: run["finished"])

    def run_folder(self, arm: str, replicate: int) -> Path:
        return self.path / "runs" / f"{slug(arm)}-{replicate}"

    def run_once(self, arm: str, replicate: int, train: Callable[[Path], Record]) -> Record:
        """The record of a run, made by `train` if there is none. Its folder appears whole or not at all."""
        folder = self.run_folder(arm, replicate)
        if folder.exists():
            return read_sealed(folder / RESULT, "lab run")
        partial = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        run = {"arm": arm, "replicate": replicate} | train(partial) | {"finished": now()}
        run = write_sealed(partial / RESULT, "lab run", run)
        partial.rename(folder)
        return run


def value_of(run: Record) -> float | None:
    return run["result"]["value"] if run["status"] == "finished" else None
