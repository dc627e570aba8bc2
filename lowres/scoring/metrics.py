"""The metrics of generated text. Each gives counts for a row, and a score for the sum of any rows' counts."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jiwer

from lowres.scoring.normalizers import Normalized


class TextMetric(NamedTuple):
    counts: Callable[[Normalized, Normalized], Sequence[int]]  # of a reference and an answer
    score: Callable[[Sequence[int]], float]
    higher_is_better: bool = False
    row_score: Callable[[Sequence[int]], float] | None = None  # if one row is not scored as a corpus is
    count_names: tuple[str, ...] = ()  # if the counts are shown to the user


def _edits(found: Any) -> list[int]:
    return [found.substitutions, found.deletions, found.insertions, found.hits + found.substitutions + found.deletions]


def _error_rate(counts: Sequence[int]) -> float:
    return sum(counts[:3]) / max(counts[3], 1)


@cache
def _sacrebleu(name: str, **options: Any) -> Any:
    import sacrebleu  # slow to import, and seldom needed

    return getattr(sacrebleu, name)(**options)


# sacrebleu's public methods need a whole corpus at once, so these two use the private ones that its bootstrap does.
def _sacrebleu_counts(name: str, reference: Normalized, answer: Normalized) -> list[int]:
    return _sacrebleu(name)._extract_corpus_statistics([answer.words], [[reference.words]])[0]


def _sacrebleu_score(name: str, counts: Sequence[int], **options: Any) -> float:
    return _sacrebleu(name, **options)._compute_score_from_stats(list(counts)).score


METRICS = {
    "wer": TextMetric(
        lambda reference, answer: _edits(jiwer.process_words(reference.words, answer.words)),
        _error_rate,
        count_names=("substitutions", "deletions", "insertions", "words"),
    ),
    "cer": TextMetric(
        lambda reference, answer: _edits(jiwer.process_characters(reference.characters, answer.characters)), _error_rate
    ),
    "exact_match": TextMetric(
        lambda reference, answer: [int(reference == answer), 1], lambda it: it[0] / it[1], higher_is_better=True
    ),
    "bleu": TextMetric(
        partial(_sacrebleu_counts, "BLEU"),
        partial(_sacrebleu_score, "BLEU"),
        higher_is_better=True,
        row_score=partial(_sacrebleu_score, "BLEU", effective_order=True),
    ),
    "chrf": TextMetric(partial(_sacrebleu_counts, "CHRF"), partial(_sacrebleu_score, "CHRF"), higher_is_better=True),
}
HIGHER_IS_BETTER = tuple(name for name, metric in METRICS.items() if metric.higher_is_better)
