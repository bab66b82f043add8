"""Files to chunks that remember their place."""

import itertools
import mimetypes
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..data.delimited import read_rows
from ..data.documents import document_of, json_lines, key_of, records_of
from ..errors import PocketError
from ..extras import required
from ..text import NotTextError, read_raw, read_text
from .chunks import passages
from .words import ENGLISH, language_of

_BLOCKS = (
    "address article aside blockquote dd details div dl dt figcaption footer form h1 h2 h3 h4 h5 h6 "
    "header hr li main nav ol p pre section summary table title tr ul"
)
_UNSEEN = {"script", "style", "template", "noscript", "svg"}


class Section(NamedTuple):
    """A file, a page or a record."""

    text: str
    place: dict[str, int]
    id: Any = None
    title: str = ""
    headings: bool = False
    has_lines: bool = False


@dataclass(frozen=True)
class Chunk:
    id: Any  # its record's, or else None
    text: str
    title: str
    place: dict[str, int]
    section: str  # all the text around it

    @property
    def searched(self) -> str:
        return searched_text(self.title, self.text)

    def language(self) -> str:
        return language_of(self.text) or language_of(self.section) or ENGLISH


def searched_text(title: str, text: str) -> str:
    return text if title in text[: len(title) + 100] else f"{title}\n{text}"


def _html_text(markup: str | bytes) -> str:
    """What a browser would show, with a blank line between blocks and headings as in Markdown."""
    bs4, blocks, parts = required("bs4", "beautifulsoup4"), set(_BLOCKS.split()), []
    with warnings.catch_warnings(action="ignore"):  # about markup that looks like XML or like a file name
        pending: list[tuple[Any, bool]] = [(bs4.BeautifulSoup(markup, "html.parser"), False)]
    while pending:
        node, verbatim = pending.pop()
        if type(node) is str:
            parts.append(node)
        elif type(node) is bs4.NavigableString:
            spaced = f"|{node}|".split()
            parts.append(str(node) if verbatim else " ".join(spaced)[1:-1])
        elif isinstance(node, bs4.Tag) and node.name not in _UNSEEN and not node.has_attr("hidden"):
            gap = "\n\n" if node.name in blocks else {"br": "\n", "td": " ", "th": " "}.get(node.name, "")
            mark = "# " if node.name in ("h1", "h2", "h3", "h4", "h5", "h6") else ""
            inside = [mark, *node.contents, gap]
            parts.append(gap if node.name in blocks else "")
            pending += [(child, verbatim or node.name == "pre") for child in reversed(inside)]
    paragraphs = (paragraph.strip() for paragraph in "".join(parts).split("\n\n"))
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph.strip("# "))


def _pdf_pages(path: Path) -> list[Section]:
    pdfium, pages = required("pypdfium2"), []
    try:
        with pdfium.PdfDocument(read_raw(path)) as document:
            for number, page in enumerate(document, 1):
                text = page.get_textpage().get_text_bounded()
                # PDFium marks a hyphen that only broke a word over two lines.
                joined = text.replace("\r\n", "\n").translate({2: None, 0xFFFE: None})
                pages.append(Section(joined, {"page": number}))
                page.close()
    except pdfium.PdfiumError as error:
        raise PocketError(f"{path} is damaged or locked ({error}): save it again with no password") from None
    if not any(page.text.strip() for page in pages):
        raise PocketError(f"{path} has no text, as in a scan: run it through OCR")
    return pages


def _table_rows(path: Path, encoding: str | None) -> list[Section]:
    """Each row with its columns' names, so that an answer cannot come from the row beside it."""
    rows, _ = read_rows(path, encoding)
    header = max(rows[:10], key=lambda row: sum(map(bool, row[1])), default=(0, []))
    found = []
    for line, cells in rows:
        pairs = itertools.zip_longest(header[1] if line > header[0] else (), cells)
        text = "; ".join(f"{name}: {cell}" if name else cell for name, cell in pairs if cell)
        found.append(Section(text, {"line": line}))
    return found


def _record(record: Any, kind: str, number: int, path: Path, text_field: str) -> Section:
    text = str(document_of(record, text_field, f"{path}, {kind} {number}"))
    id_key, title = key_of(record, "id") or key_of(record, "_id"), record.get(key_of(record, "title"))
    own_id = f"{path}#{number}" if record.get(id_key) is None else record[id_key]
    return Section(text, {kind: number}, own_id, title if isinstance(title, str) else "")


def read_records(path: Path) -> list[Section]:
    """The lines of a file as JSON records, whatever its name."""
    return [_record(*found, path, "text") for found in json_lines(path, [read_text(path)])]


def sections(path: Path, text_field: str, encoding: str | None) -> list[Section]:
    name = path.name.lower().removesuffix(".gz")
    media = (mimetypes.guess_type(name)[0] or "").partition("/")[0]
    if media in ("image", "audio", "video") and not name.endswith(".ts"):  # TypeScript, more often than video
        raise NotTextError(f"{path} is {media}, not text")
    if name.endswith(".pdf"):
        return _pdf_pages(path)
    if name.endswith((".csv", ".tsv")):
        return _table_rows(path, encoding)
    if name.endswith((".html", ".htm", ".xhtml")):
        try:
            markup: str | bytes = read_text(path)
        except NotTextError:
            markup = read_text(path, encoding) if encoding else read_raw(path)  # it may declare its encoding
        return [Section(_html_text(markup), {}, headings=True)]
    text = read_text(path, encoding)
    if (records := records_of(path, text, text_field)) is not None:
        return [_record(*found, path, text_field) for found in records]
    return [Section(text, {}, headings=name.endswith((".md", ".markdown", ".mdx")), has_lines=True)]


def chunks_of(found: list[Section]) -> Iterator[Chunk]:
    for section in found:
        text, line, counted = section.text if section.text.strip() else section.title, 1, 0
        for start, stop, heading in passages(text, section.headings):
            line, counted = line + text.count("\n", counted, start), start
            place = section.place | ({"line": line} if section.has_lines else {}) | {"start": start}
            yield Chunk(section.id, text[start:stop], section.title or heading, place, text)
