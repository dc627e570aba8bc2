"""How near an answer is to its reference."""

import re
import unicodedata

import jiwer

from lowres.tasks.protocol import MetricSum


def normalised(text: str) -> str:
    """NFKC, case-folded, with punctuation as spaces, but for an apostrophe in a word, and a number's own."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    inside = {match.start() for match in re.finditer(r"(?<=\w)'(?=\w)|(?<=\d)\.(?=\d)|(?<!\S)-(?=\d)", text)}
    spaced = (
        " " if unicodedata.category(mark)[0] == "P" and at not in inside else mark for at, mark in enumerate(text)
    )
    return " ".join("".join(spaced).split())


def compared(reference: str, answer: str) -> dict[str, MetricSum]:
    """Edits add up over the whole data, and are divided by the references' length."""
    reference, answer = normalised(reference), normalised(answer)
    words, marks = jiwer.process_words(reference, answer), jiwer.process_characters(reference, answer)
    return {
        "wer": MetricSum(words.substitutions + words.deletions + words.insertions, len(reference.split())),
        "cer": MetricSum(marks.substitutions + marks.deletions + marks.insertions, len(reference)),
        "exact_match": MetricSum(float(reference == answer), 1),
    }
