"""Documents of each kind, cut into chunks."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from pocketlm import PocketError
from pocketlm.retrieval.chunks import LONGEST, passages
from pocketlm.retrieval.sources import chunks_of, sections

PIECES = st.sampled_from(
    ["word ", "End. ", "\n", "\n\n", "# Title\n", "```\n", "山" * 200, "x" * 900, " " * 50]
)
FILLER = "This sentence is here so that the paragraph has some length. " * 6


def chunks(path):
    return list(chunks_of(sections(path, "text", None)))


def write_pdf(path, pages):
    with PdfPages(path) as document:
        for text in pages:
            figure = Figure()
            figure.text(0.1, 0.5, text)
            document.savefig(figure)
    return path


@given(st.lists(PIECES, max_size=60).map("".join), st.booleans())
def test_passages_hold_all_the_text_once(text, headings):
    parts = [text[start:stop] for start, stop, _ in passages(text, headings)]
    assert "".join("".join(parts).split()) == "".join(text.split())
    assert all(part == part.strip() and 0 < len(part.encode()) < 1.3 * LONGEST for part in parts)


def test_markdown_follows_paragraphs_and_headings(tmp_path):
    text = f"# Boats\n\n{FILLER}\n\n{FILLER}\n\n## Trains\n\nShort.\n\n```\n\n# a comment\n```\n"
    (tmp_path / "a.MD").write_text(text)
    found = chunks(tmp_path / "a.MD")
    assert [(chunk.title, chunk.place["line"]) for chunk in found] == [
        ("Boats", 1),
        ("Boats", 5),
        ("Trains", 7),
    ]
    assert all(text[chunk.place["start"] :].startswith(chunk.text) for chunk in found)
    assert found[1].searched.startswith("Boats\n")


def test_a_long_paragraph_is_cut_between_sentences():
    text = FILLER * 12
    assert [text[stop - 1] for _, stop, _ in passages(text, False)] == ["."] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "windows-1252"])
def test_html_gives_what_a_browser_shows(encoding, tmp_path):
    page = (
        f'<html><head><meta charset="{encoding}"><style>p {{}}</style><script>var x</script></head><body>'
        "<h1> <a>Menu</a></h1><!-- note --><p>Un   ca<b>fé</b>\n&amp; <i>tea</i><p hidden>No</p>"
        "<table><tr><td>one</td><td>two</td></tr></table>"
    )
    (tmp_path / "a.html.gz").write_bytes(gzip.compress(page.encode(encoding)))
    (chunk,) = chunks(tmp_path / "a.html.gz")
    assert (chunk.title, " ".join(chunk.text.split())) == ("Menu", "# Menu Un café & tea one two")


def test_pdf_pages(tmp_path):
    found = chunks(write_pdf(tmp_path / "a.pdf", ["First page.", "", "The harbour is closed."]))
    assert [(chunk.text, chunk.place["page"]) for chunk in found] == [
        ("First page.", 1),
        ("The harbour is closed.", 3),
    ]
    with pytest.raises(PocketError, match="OCR"):
        chunks(write_pdf(tmp_path / "scan.pdf", [""]))


def test_records_keep_their_ids_and_titles(tmp_path):
    lines = '{"ID": 0, "Text": "a"}\n\n{"_id": "x", "title": "T", "text": "b"}\n{"text": ""}\n{"text": "c"}'
    (path := tmp_path / "a.jsonl").write_text(lines, encoding="utf-8-sig")
    assert [(chunk.id, chunk.searched) for chunk in chunks(path)] == [
        (0, "a"),
        ("x", "T\nb"),
        (f"{path}#5", "c"),
    ]
