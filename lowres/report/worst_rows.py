"""Find the answers with the most word errors, and align their words with the reference's."""

import heapq
import unicodedata
from itertools import zip_longest
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jiwer

from lowres.config.stage import Normalizer
from lowres.report.history import History
from lowres.scoring.normalizers import NORMALIZERS

_MAX_ROWS = 10
_EDITS = ("substitutions", "deletions", "insertions")


class Word(NamedTuple):
    kind: str  # jiwer's: equal, substitute, delete or insert
    reference: str
    answer: str


class WorstRow(NamedTuple):
    record: dict[str, Any]  # its line of the predictions file
    audio: list[Path]
    manifest: Path
    errors: int
    reference_words: int
    words: list[Word]
    direction: str


def worst_rows(stage: History) -> list[WorstRow] | None:
    """Return the worst rows of the stage's evaluation, or None if it has no saved answers."""
    event, normalizer = stage.evaluation, stage.plan.stage.eval.normalizer
    if not event or stage.plan.stage.eval.samples:
        return None

    def errors(record: dict[str, Any]) -> int:
        # Without the WER, a row has no counts, and these names may be columns of the manifest.
        counts = record if "substitutions" in event else vars(_align(record, normalizer))
        return sum(counts[name] for name in _EDITS)

    worst = heapq.nlargest(_MAX_ROWS, ((errors(it), it) for it in stage.predictions()), key=itemgetter(0))
    return [_describe(record, count, normalizer) for count, record in worst if count] if worst else None


def _align(record: dict[str, Any], normalizer: Normalizer) -> jiwer.WordOutput:
    """Align the words that were scored. Earlier releases did not save them."""
    if "normalized_reference" in record:
        return jiwer.process_words(record["normalized_reference"], record["normalized_prediction"])
    normalize = NORMALIZERS[normalizer]
    return jiwer.process_words(normalize(record["reference"]).words, normalize(record["prediction"]).words)


def _describe(record: dict[str, Any], errors: int, normalizer: Normalizer) -> WorstRow:
    aligned = _align(record, normalizer)
    (reference,), (answer,), (chunks,) = aligned.references, aligned.hypotheses, aligned.alignments
    words = [
        Word(it.type, *pair)
        for it in chunks
        for pair in zip_longest(
            reference[it.ref_start_idx : it.ref_end_idx], answer[it.hyp_start_idx : it.hyp_end_idx], fillvalue=""
        )
    ]
    audio, direction = list(map(Path, record.get("audio", ()))), _direction("".join(reference + answer))
    return WorstRow(record, audio, Path(record["file"]), errors, len(reference), words, direction)


def _direction(text: str) -> str:
    """Return the direction of the first letter. HTML's `auto` would follow a word that was inserted before it."""
    strong = (kind for kind in map(unicodedata.bidirectional, text) if kind in ("L", "R", "AL"))
    return "ltr" if next(strong, "L") == "L" else "rtl"
