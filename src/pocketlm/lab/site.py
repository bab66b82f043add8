"""The report: an index, a page for each experiment, and its tables."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from markdown_it import MarkdownIt

from ..errors import PocketError
from ..formats.files import write_atomically
from ..formats.locks import held
from ..formats.tables import csv_bytes
from . import charts, exports, wording
from .record import HEADER, PLAN, Experiment, Record, slug
from .summary import summarise

FOLDER, MANIFEST = "report", ".pocketlm-report"


def _experiment_folders(root: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(
            name for name in subfolders if name[0] != "." and name not in ("runs", "trials")
        )
        if HEADER in names or (PLAN in names and Path(folder, "runs").is_dir()):
            yield Path(folder)


def _headline(summary: Record, chosen: tuple[str, ...], source: Path) -> list[Record]:
    arms = {arm["name"]: arm for arm in summary["arms"]}
    if unknown := [name for name in chosen if name not in arms]:
        raise PocketError(
            f"{source}: the headline names {unknown[0]!r}; choose from the arms {', '.join(arms)}"
        )
    ranked = sorted((arm for arm in arms.values() if arm["mean"] is not None), key=lambda arm: arm["mean"])
    best = ranked[:1] if summary["lower_is_better"] else ranked[-1:]
    names = chosen or dict.fromkeys(arm["name"] for arm in (*summary["arms"][:1], *best))
    cards = [arms[name] for name in names]
    references = [
        {"name": name, "mean": value, "verdict": "reference"} for name, value in summary["references"].items()
    ]
    return (cards + references)[:3]


def _page(path: Path, root: Path) -> Record:
    experiment = Experiment(path)
    header, plan, runs = experiment.header(), experiment.plan(), experiment.runs()
    name = path.relative_to(root).as_posix() if path != root else root.resolve().name
    summary = summarise(experiment, plan, runs) if plan else None
    status = "planned" if not runs else "concluded" if summary and summary["complete"] else "active"
    page = header.model_dump() | {
        "name": name,
        "file": slug(name),
        "title": header.title or name,
        "status": header.status or status,
        "outcome": header.outcome or (wording.outcome(summary) if summary and runs else "n/a"),
        "answer": header.answer or (wording.answer(summary) if summary else "No result yet."),
        "caveats": [*(summary["caveats"] if summary else ()), *header.caveats],
        "updated": max((run["finished"] for run in runs), default=plan["opened"] if plan else "")[:10],
    }
    headline = _headline(summary, header.headline, path / HEADER) if summary else []
    return page | {"plan": plan, "runs": runs, "summary": summary, "headline": headline}


def _link(pages: list[Record]) -> None:
    """A name may be a path from the report's root, or a neighbouring folder's."""
    by_name = {page["name"]: page for page in pages}
    for page in pages:
        for key in ("related", "superseded_by"):
            beside = Path(page["name"]).parent
            found = [by_name.get((beside / name).as_posix()) or by_name.get(name) for name in page[key]]
            page[key] = [target or {"title": name} for target, name in zip(found, page[key], strict=True)]


def _rendered(pages: list[Record]) -> dict[str, bytes]:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # Raw HTML stays text, and an image would be fetched from elsewhere.
    templates.filters["markdown"] = MarkdownIt("js-default").disable("image").render
    templates.globals |= {"wording": wording, "charts": charts, "exports": exports}
    texts = {
        "index.html": templates.get_template("index.html").render(pages=pages),
        "index.md": exports.index_markdown(pages),
    }
    tables: dict[str, list[Record]] = {}
    for page in pages:
        stem = f"experiments/{page['file']}"
        texts[f"{stem}.html"] = templates.get_template("experiment.html").render(page=page)
        texts[f"{stem}.md"] = exports.page_markdown(page)
        tables |= {f"{stem}.{name}.csv": rows for name, rows in exports.tables(page).items()}
    tables["arms.csv"] = [
        {"experiment": page["name"]} | row for page in pages for row in exports.tables(page).get("arms", ())
    ]
    return {name: text.encode(errors="replace") for name, text in texts.items()} | {
        name: csv_bytes(rows) for name, rows in tables.items()
    }


def build_site(root: Path) -> dict[str, Any]:
    pages = [_page(path, root) for path in _experiment_folders(root)]
    if not pages:
        raise PocketError(
            f"{root} holds no experiment: give the --out of compare or sweep, or a folder above it"
        )
    _link(pages)
    pages.sort(key=lambda page: page["updated"], reverse=True)
    files, target = _rendered(pages), root / FOLDER
    manifest = target / MANIFEST
    earlier = set(manifest.read_text().split()) if manifest.exists() else set()
    if foreign := [name for name in files if name not in earlier and (target / name).exists()]:
        raise PocketError(f"{target / foreign[0]} is not from an earlier report: move it away")
    with held(target / ".lock"):
        write_atomically(manifest, "\n".join(sorted({*earlier, *files})).encode())
        (target / "experiments").mkdir(exist_ok=True)
        for path in (target / "experiments").iterdir():
            if f"experiments/{path.name}" in earlier - set(files):
                path.unlink()
        for name, content in files.items():
            (target / name).write_bytes(content)
    return {
        "index": str(target / "index.html"),
        "experiments": len(pages),
        "runs": sum(len(page["runs"]) for page in pages),
    }
