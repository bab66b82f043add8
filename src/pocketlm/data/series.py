"""A time series from a CSV file, as spreadsheets and loggers save it."""

import logging
import re
import statistics
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import numpy as np
from dateutil import parser as dates

from ..errors import PocketError
from .delimited import read_rows

_DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}|\d[ -]?[^\W\d]{3,9}\.?[ -]\d|[^\W\d]{3,9}\.? \d{1,2},? \d{4}"
)
_TIME = re.compile(r"\d:\d\d")
_CLOCK_NAME = re.compile(
    r"|unnamed: 0|#|id|index|t|step|year|month|day|hour|minute|second|epoch|(date|time|unix).*"
    r"|ts|millis|record|.*_(id|at|time)",
    re.IGNORECASE,
)
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?") for mark, other in (",.", ".,")
}
_EITHER = re.compile(r"[-+]?\d{1,3},\d{3}")
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_MISSING = {"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "null", "none", "#div/0!", "#value!", "#num!"}
_UNIT = re.compile(
    r"|-+|[\[(].*[\])]|\S{0,4}[°%/µ²³]\S{0,4}|([dD]eg ?)?[CFK]|[kmM]?(Wh?|V|A|Pa|Hz|s|m|g)|hPa|ppm|Smp|Avg"
)
_DRESSING = str.maketrans({"−": "-"} | dict.fromkeys(" \u00a0\u202f'’%$€£"))


log = logging.getLogger(__name__)


def _is_comment(first: str) -> bool:
    return first.startswith("#") and first != "#" and first.lower() not in _MISSING


def _is_number(cell: str) -> bool:
    return not _DATE.search(cell) and bool(_NUMBER.fullmatch(cell.translate(_DRESSING)))


def _has_decimal_commas(columns: list[list[str]], separator: str, path: Path) -> bool:
    if not any("," in "".join(cells) for cells in columns):
        return False
    numbers = [[cell.translate(_DRESSING) for cell in cells if _is_number(cell)] for cells in columns]
    if any("," in cell and not _GROUPED[","].fullmatch(cell) for cells in numbers for cell in cells):
        return True
    either = [cells[0] for cells in numbers if cells and all(map(_EITHER.fullmatch, cells))]
    if not either or separator == "," or any("." in cell for cells in numbers for cell in cells):
        return False
    if separator != ";":
        raise PocketError(f"{path}: {either[0]} may have decimals or thousands; save it with decimal points")
    return True


def _numbers(cells: list[tuple[int, str]], name: str, comma: bool, path: Path) -> list[float]:
    """One column. With `comma`, that is the decimal mark, unless the column shows otherwise."""
    if not comma:
        with suppress(ValueError):  # most columns are plain numbers, and this is much faster
            if not np.isinf(values := [float(cell or "nan") for _, cell in cells]).any():
                return values
    plain = [cell.translate(_DRESSING) for _, cell in cells]
    comma = comma and not any("." in cell and not _GROUPED["."].fullmatch(cell) for cell in plain)
    values = []
    for (line, cell), digits in zip(cells, plain, strict=True):
        group = "." if comma else ","
        digits = digits.replace(group, "") if _GROUPED[group].fullmatch(digits) else digits
        try:
            values.append(float(digits.replace(",", ".")) if _is_number(cell) else np.nan)
        except ValueError:
            values.append(np.nan)
        if not np.isfinite(values[-1]) and cell.lower() not in _MISSING:
            raise PocketError(
                f"{path}, line {line}: column {name!r} holds {cell!r}; put a number there, or nothing"
            )
    return values


def _day_first(cells: list[str]) -> list[bool]:
    """The readings of day and month that the dates leave open."""
    pairs = [match.groups() for cell in cells if (match := re.match(r"(\d{1,2})[-/.](\d{1,2})[-/.]", cell))]
    if not pairs:
        return [False]
    return [first for first in (False, True) if all(int(pair[first]) <= 12 for pair in pairs)]


def _time_order(cells: list[str], path: Path) -> int:
    """1 if the dates rise, and -1 if they fall."""
    some, directions = cells[:: max(1, len(cells) // 2000)], set()
    for first in _day_first(cells):
        try:
            times = [
                dates.parse(cell, default=datetime(2000, 1, 1), dayfirst=first, ignoretz=True)
                for cell in some
            ]
        except (ValueError, OverflowError):
            return 1  # not dates that we can read: the file's own order stands
        directions |= {1} if times == sorted(times) else {-1} if times[::-1] == sorted(times) else set()
    if len(directions) != 1:
        raise PocketError(
            f"{path}: the rows are in no clear order of time; sort them by date, written as 2024-01-31"
        )
    return directions.pop()


def _is_clock(name: str, values: list[float]) -> bool:
    steps = np.diff(values)
    return bool(_CLOCK_NAME.fullmatch(name) or (len(steps) > 50 and steps[0] and (steps == steps[0]).all()))


def _header(above: list[list[str]], numeric: list[int], width: int) -> list[str]:
    """The last row above the data, or the one before its rows of units."""
    while len(above) > 1 and 2 * sum(bool(_UNIT.fullmatch(above[-1][at])) for at in numeric) > len(numeric):
        if sum(map(bool, above[-2])) < max(2, width // 2):
            break  # a title
        above = above[:-1]
    return above[-1] if above else [f"column {column + 1}" for column in range(width)]


def read_series(path: Path, encoding: str | None = None) -> tuple[list[str], np.ndarray]:
    """The names of the numeric columns, and their values as [time, columns], oldest first; gaps are NaN."""
    rows, separator = read_rows(path, encoding)
    rows = [row for row in rows if not _is_comment(row[1][0])]
    middle = rows[len(rows) // 2 :][:50]
    width = min(statistics.multimode(len(cells) for _, cells in middle), default=0)
    rows = [(line, cells + [""] * (width - len(cells))) for line, cells in rows]
    spread = middle + rows[20 : -20 : 1 + len(rows) // 1000]  # past any one gap

    def mostly(column: int, test: Callable[[str], object]) -> bool:
        some = (cells[column] for _, cells in spread if len(cells) > column)
        filled = [cell for cell in some if cell.lower() not in _MISSING]
        return 2 * sum(bool(test(cell)) for cell in filled) > len(filled)

    numeric = [column for column in range(width) if mostly(column, _is_number)]
    dated = [column for column in range(width) if mostly(column, _DATE.search)]

    def is_data(cells: list[str]) -> bool:
        return any(_is_number(cells[column]) for column in numeric) and all(
            _DATE.search(cells[c]) for c in dated
        )

    # Titles and the header stand above the data; totals and notes may stand below.
    indices = range(len(rows))
    ends = (next((at for at in order if is_data(rows[at][1])), None) for order in (indices, indices[::-1]))
    if not (places := [at for at in ends if at is not None]):
        raise PocketError(f"{path} has no column of numbers: give a CSV with one row for each point in time")
    above = [cells for _, cells in rows[: places[0]][-5:]]
    header = _header(above, numeric, width)
    body = [row for row in rows[places[0] : places[-1] + 1] if row[1] not in above]  # a logger may restart
    for line, cells in body:
        if not all(re.search(r"\d", cells[column]) for column in dated):
            raise PocketError(f"{path}, line {line}: this row has no date; give it one, or delete it")
        if any(cells[width:]):
            raise PocketError(
                f"{path}, line {line}: {len(cells)} cells where other rows have {width}; check its separators"
            )
    comma = _has_decimal_commas([[cells[at] for _, cells in body] for at in numeric], separator, path)
    columns = {
        column: _numbers([(line, cells[column]) for line, cells in body], header[column], comma, path)
        for column in numeric
    }
    clocks = [at for at in numeric if len(numeric) > 1 and _is_clock(header[at], columns[at])]
    kept = [column for column in numeric if column not in clocks] or numeric
    if left_out := [header[column] for column in range(width) if column not in kept and header[column]]:
        log.info("Not forecast, being times or text: %s.", ", ".join(left_out))
    stamps = sorted({*dated, *clocks, *(column for column in range(width) if mostly(column, _TIME.search))})
    moments = [tuple(cells[column] for column in stamps) for _, cells in body]
    # A few may repeat, as an hour does when the clocks go back.
    if dated and len(set(moments)) < 0.9 * len(moments):
        raise PocketError(
            f"{path} has several rows for one point in time: give each series a column of its own"
        )
    direction = _time_order([cells[dated[0]] for _, cells in body], path) if dated else 1
    if clocks and not dated and (np.diff(columns[clocks[0]]) < 0).all():
        direction = -1
    return [header[column] for column in kept], np.array([columns[column] for column in kept]).T[::direction]
