"""Score an evaluation's answers: each row, all the rows or some of them, and how uncertain the total is."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lowres.config.stage import EvalSpec
from lowres.scoring.metrics import METRICS, TextMetric
from lowres.scoring.normalizers import NORMALIZERS

_RESAMPLES = 1000
_PERCENTILES = (2.5, 97.5)


class Scorer:
    """Keeps each row's counts, and not its text. Rows are numbered in the order in which they are added."""

    def __init__(self, spec: EvalSpec, scored_part: Callable[[str], str] = str) -> None:
        """`scored_part` takes from a reference the part that an answer should equal."""
        self._metrics: dict[str, TextMetric] = {name: METRICS[name] for name in spec.generation_metrics}
        self._normalize, self._scored_part = NORMALIZERS[spec.normalizer], scored_part
        self._counts: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self._cut = array("q")

    def __len__(self) -> int:
        return len(self._cut)

    def add(self, record: dict[str, Any]) -> dict[str, Any]:
        """Score a prediction record, and return the fields to save with it."""
        texts = self._normalize(self._scored_part(record["reference"])), self._normalize(record["prediction"])
        fields: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            self._counts[name].extend(counts := metric.counts(*texts))
            fields |= {name: (metric.row_score or metric.score)(counts)}
            fields |= zip(metric.count_names, counts, strict=False)
        self._cut.append(not record["complete"])
        return fields | {"normalized_reference": texts[0].words, "normalized_prediction": texts[1].words}

    def scores(self, rows: np.ndarray) -> dict[str, float]:
        return {name: self._metrics[name].score(counts[rows].sum(0).tolist()) for name, counts in self._tables()}

    def counts(self, rows: np.ndarray) -> dict[str, int]:
        """Count these rows' word errors of each kind, and their answers that the token limit cut."""
        found: dict[str, int] = {}
        for name, counts in self._tables():
            found |= zip(self._metrics[name].count_names, counts[rows].sum(0).tolist(), strict=False)
        return found | {"cut_answers": int(np.asarray(self._cut)[rows].sum())}

    def intervals(self) -> dict[str, list[float]]:
        """Return each score's 95% interval, by resampling the rows. The seed is fixed, so a repeat gives the same."""
        random, scores = np.random.RandomState(0), defaultdict(list)
        tables = [(name, counts.astype(np.float64)) for name, counts in self._tables()]
        for _ in range(_RESAMPLES):
            drawn = np.bincount(random.randint(len(self), size=len(self)), minlength=len(self)).astype(np.float64)
            for name, counts in tables:
                scores[name].append(self._metrics[name].score((drawn @ counts).astype(np.int64).tolist()))
        return {name: np.percentile(values, _PERCENTILES).tolist() for name, values in scores.items()}

    def _tables(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, np.asarray(counts).reshape(len(self), -1)) for name, counts in self._counts.items())
