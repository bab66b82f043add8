"""Cut a text into passages that follow its paragraphs."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..text import utf8

LONGEST, _SHORTEST = 1600, 300  # in bytes, which measure content more evenly across scripts than characters
_LONGEST_HEADING = 200
_BLANK_LINES = re.compile(r"\n\s*\n")
_HEADING = re.compile(r"#{1,6}[ \t]+(.*)")
_FENCE = re.compile(r"^ {0,3}(?:```|~~~)", re.MULTILINE)
_ENDS = "[.!?][\"'”’)]?"
_CUTS = [re.compile(cut) for cut in (rf"{_ENDS}\n", rf"{_ENDS}\s|[。！？।]", r"\n", r"\s|[，、]")]


class Span(NamedTuple):
    start: int
    stop: int
    heading: str  # the last one before it


def _trimmed(text: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
    part = text[start:stop]
    if part.strip():
        yield stop - len(part.lstrip()), start + len(part.rstrip())


def _paragraphs(text: str) -> Iterator[tuple[int, int]]:
    start = 0
    for gap in _BLANK_LINES.finditer(text):
        yield from _trimmed(text, start, gap.start())
        start = gap.end()
    yield from _trimmed(text, start, len(text))


def _pieces(text: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """A long paragraph in parts of like size, cut at the strongest boundaries there are."""
    while (room := len(utf8(text[start : min(stop, start + LONGEST)])[:LONGEST].decode(errors="replace"))) < (
        left := stop - start
    ):
        aim = start + left // math.ceil(left / room)
        low, high = (start + aim) // 2, start + room
        found = ([match.end() for match in cut.finditer(text, low, high)] for cut in _CUTS)
        cut = min(next(filter(None, found), [aim]), key=lambda at, aim=aim: abs(at - aim))  # type: ignore[misc]
        yield from _trimmed(text, start, cut)
        start = cut
    yield from _trimmed(text, start, stop)


def passages(text: str, headings: bool) -> list[Span]:
    """Short paragraphs join the next. With `headings`, a Markdown heading starts a new passage."""
    spans: list[Span] = []
    heading, in_code, bare_heading = "", False, False
    for start, stop in _paragraphs(text):
        title = _HEADING.match(text, start, stop) if headings and not in_code else None
        in_code ^= len(_FENCE.findall(text, start, stop)) % 2 == 1
        heading = title[1].strip("# ")[:_LONGEST_HEADING] if title else heading
        for low, high in _pieces(text, start, stop):
            last = spans[-1] if spans else None
            short = last and len(utf8(text[last.start : last.stop])) < _SHORTEST
            if last and short and (bare_heading or not title) and high - last.start <= LONGEST + _SHORTEST:
                spans[-1] = Span(last.start, high, heading)
            else:
                spans.append(Span(low, high, heading))
        bare_heading = bool(title and title.end() == stop)
    return spans
