"""Normalize a reference or an answer before it is scored."""

import unicodedata
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import regex

from lowres.config.stage import Normalizer

# The scripts that are written without spaces between words. U+30FC lengthens a vowel in either kana.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_UNSPACED_CHARACTER = regex.compile(rf"{_UNSPACED}\p{{M}}*")
_SPACE_BESIDE_ONE = regex.compile(rf" (?={_UNSPACED})|(?<={_UNSPACED}\p{{M}}*) ")
# What people type for an apostrophe or a minus sign.
_VARIANTS = str.maketrans(dict.fromkeys("\u2018\u2019\u02bc\u00b4`", "'") | {"\u2212": "-", "\u2013": "-"})
_VARIANTS |= str.maketrans({"\u066b": ".", "\u066c": ","})  # Arabic's separators in numbers
# NFKC would turn 1½ into 11/2, and 10² into 102.
_BEFORE_A_FRACTION = regex.compile(r"(?<=\d)(?=\p{No})")
# Invisible characters; the dot that the Turkish İ leaves in lower case; and the commas of 1,000.
_DROPPED = regex.compile(r"\p{Default_Ignorable_Code_Point}|(?<=i)\u0307|(?<=\d),(?=(\d\d,)*\d{3}(?!\d))|(?<=\d) (?=%)")
# The punctuation that belongs to a word or a number: it's, 1.5, .5, -5, -.5, -$5, 5% and 1,5 (but not 1,2,3).
_KEPT = r"(?<=\w)'(?=\w)|(?<![\p{L}\p{M}.])\.(?=\d)|(?<![\w%-])-(?=\p{Sc}?\.?\d)|(?<=\d)%"
_KEPT += r"|(?<=(?<![\d,])\d+),(?=\d++(?!,\d))"
_PUNCTUATION = regex.compile(rf"(?!{_KEPT})\p{{P}}\p{{M}}*|(?<!\S)\p{{M}}+")


class Normalized(NamedTuple):
    words: str  # with a space between each two
    characters: str


def _default(text: str) -> Normalized:
    """Fold case and remove punctuation. In a script without spaces, each character is a word."""
    # Case folding splits some letters from their accents, so they are composed again.
    folded = unicodedata.normalize("NFKC", _BEFORE_A_FRACTION.sub(" ", text.translate(_VARIANTS))).casefold()
    spaced = _UNSPACED_CHARACTER.sub(r" \g<0> ", unicodedata.normalize("NFKC", _DROPPED.sub("", folded)))
    words = " ".join(_PUNCTUATION.sub(" ", spaced).split())
    return Normalized(words, _SPACE_BESIDE_ONE.sub("", words))


def joined(texts: Iterable[str]) -> str:
    """Join the answers for a recording's pieces with spaces, except where the script has none."""
    parts: list[str] = []
    for text in filter(None, texts):
        unspaced = parts and _UNSPACED_CHARACTER.search(parts[-1][-2:]) and _UNSPACED_CHARACTER.match(text)
        parts += [text] if unspaced or not parts else [" ", text]
    return "".join(parts)


@cache
def english_normalizer() -> Callable[[str], str]:
    from whisper_normalizer.english import EnglishTextNormalizer

    normalizer = EnglishTextNormalizer()
    for word in ("cause", "kinda", "sorta", "dunno"):  # the paper's normalizer, and transformers', leave these alone
        normalizer.replacers.pop(rf"\b{word}\b", None)
    return normalizer


def _unchanged(text: str) -> Normalized:
    return Normalized(text.strip(), text.strip())


NORMALIZERS: dict[Normalizer, Callable[[str], Normalized]] = {
    "default": _default,
    "whisper-english": lambda text: _unchanged(english_normalizer()(text)),
    "none": _unchanged,
}
