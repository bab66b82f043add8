"""The rows of a CSV file, whatever separates its cells."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..errors import PocketError
from ..text import read_text

Row = tuple[int, list[str]]  # the line's number, and its cells


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any(stripped := list(map(str.strip, cells))):
            yield reader.line_num, stripped


def _separator(text: str) -> str:
    """The first that splits most lines alike. A comma comes last, as it may be a decimal mark."""
    for separator in "\t;|":
        sizes = (len(cells) for _, cells in _rows(text, separator) if not re.match("#.", cells[0]))
        counts = Counter(itertools.islice(sizes, 200))  # of lines that are not comments
        if counts and counts.most_common(1)[0][0] > 1:
            return separator
    return ","


def read_rows(path: Path, encoding: str | None) -> tuple[list[Row], str]:
    """Those that are not blank, and the separator."""
    text = read_text(path, encoding)
    try:
        return list(_rows(text, separator := _separator(text))), separator
    except csv.Error as error:
        raise PocketError(f"{path} is not CSV ({error}): save it as CSV") from None
