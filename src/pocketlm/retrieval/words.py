"""Text to search terms, in any language."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from ..extras import required

regex = required("regex")

ENGLISH = "en"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_LETTER = r"[\p{L}\p{M}\p{N}]"
_WORD = regex.compile(rf"(?V1)[{_LETTER}--{_UNSPACED}]{{1,64}}")
_ASCII_WORD = re.compile("[a-z0-9]{1,64}")
_BEYOND_ASCII = re.compile("[^\0-\x7f\xa0£€•–—‘’“”…]")  # those marks are in no word
_RUN = regex.compile(rf"(?V1)[{_LETTER}&&{_UNSPACED}]+")
# Marks that people leave out when they type, and invisible characters such as soft hyphens.
_OPTIONAL = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}])\p{Mn}+|[\u00ad\u200c\u200d\u2060]")
_ONLY_ENGLISH = frozenset(_WORD.findall("the and that with this from which were have you they their would"))
_STOP_WORDS = _ONLY_ENGLISH | frozenset(
    _WORD.findall(
        "a an are as at be been by can did do does for had has how i in into is it its my of on or s "
        "there these to was what when where who whom whose why will"
    )
)
_SAMPLE = 600  # characters


def words_of(text: str) -> list[str]:
    """Scripts without spaces give each character and each pair of neighbours."""
    if text.isascii() or not _BEYOND_ASCII.search(text):
        return _ASCII_WORD.findall(text.lower())
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    text = unicodedata.normalize("NFC", _OPTIONAL.sub("", folded))
    words = _WORD.findall(text)
    for run in _RUN.findall(text):
        words += [*run, *(run[at : at + 2] for at in range(len(run) - 1))]
    return words


@functools.cache
def _stemmer(language: str) -> Any:
    try:
        return required("Stemmer", "PyStemmer").Stemmer(language, 200_000).stemWords
    except KeyError:
        return list


def terms_of(text: str, language: str) -> list[str]:
    return _stemmer(language)(words_of(text))


def query_terms(query: str, languages: Iterable[str]) -> list[frozenset[str]]:
    """For each distinct word, its stems in all the languages."""
    words = words_of(query)
    words = [word for word in words if word not in _STOP_WORDS] or words
    stems = zip(*(_stemmer(language)(words) for language in languages), strict=True)
    return list(dict.fromkeys(map(frozenset, stems)))


@functools.cache
def _identifier() -> Any:
    module = required("py3langid.langid", "py3langid")
    return module.LanguageIdentifier.from_model_file(module.MODEL_FILE, norm_probs=True)


def language_of(text: str) -> str | None:
    """None if the text is too short or too odd to tell."""
    sample = text[max(0, len(text) - _SAMPLE) // 2 :][:_SAMPLE]
    if not (words := sample.lower().split()):
        return None
    if sum(map(_ONLY_ENGLISH.__contains__, words)) >= 0.05 * max(len(words), len(sample) / 8):
        return ENGLISH  # it spares most English text the slower classifier
    (language, odds), *others = _identifier().rank(sample)
    english = dict(others).get(ENGLISH, odds)
    if language == ENGLISH or (odds > 20 * english and language != "zxx"):  # zxx: not a language
        return str(language)
    return None
