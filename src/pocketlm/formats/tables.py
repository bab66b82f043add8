"""Rows of values as CSV and as Markdown. Text in them stays text."""

import csv
import io
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, Any]]


def _columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(itertools.chain(*rows)))


def _inert(value: Any) -> Any:
    # A spreadsheet would run text that starts like a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


def csv_bytes(rows: Rows) -> bytes:
    out, columns = io.StringIO(), _columns(rows)
    csv.writer(out).writerows(map(_inert, line) for line in [columns, *(map(r.get, columns) for r in rows)])
    return out.getvalue().encode(errors="replace")


def markdown_text(text: object) -> str:
    # An underscore within a word marks nothing.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))


def markdown_table(rows: Rows) -> str:
    columns = _columns(rows)
    lines = [columns, ["---"] * len(columns), *([row.get(key, "") for key in columns] for row in rows)]
    return "".join(f"| {' | '.join(map(markdown_text, line))} |\n" for line in lines) if rows else ""
