"""Compare an answer with its reference: the saved record of both, and WER, CER and exact match."""

import re
import unicodedata
from typing import Any

import jiwer

from lowres.data.examples import clips_of
from lowres.data.index import Example
from lowres.tasks.protocol import MetricSum


def prediction_record(example: Example, answer: str, *, complete: bool) -> dict[str, Any]:
    given = {name: example[name] for name in ("file", "row", "prompt", "reference")}
    return given | {"audio": [clip.path for clip in clips_of(example)], "prediction": answer, "complete": complete}


def normalised(text: str) -> str:
    """Apply NFKC and case folding, and turn punctuation into spaces, except in words like "it's" and in numbers."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    inside = {match.start() for match in re.finditer(r"(?<=\w)'(?=\w)|(?<=\d)\.(?=\d)|(?<!\S)-(?=\d)", text)}
    spaced = (
        " " if unicodedata.category(char)[0] == "P" and at not in inside else char for at, char in enumerate(text)
    )
    return " ".join("".join(spaced).split())


def score_answer(reference: str, answer: str) -> dict[str, MetricSum]:
    """Score one answer. Edits and reference lengths are summed over all the data before they are divided."""
    reference, answer = normalised(reference), normalised(answer)
    words, chars = jiwer.process_words(reference, answer), jiwer.process_characters(reference, answer)
    return {
        "wer": MetricSum(words.substitutions + words.deletions + words.insertions, len(reference.split())),
        "cer": MetricSum(chars.substitutions + chars.deletions + chars.insertions, len(reference)),
        "exact_match": MetricSum(float(reference == answer), 1),
    }
