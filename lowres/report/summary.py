"""Summarize a run's metrics.jsonl in one pass, in memory that does not grow with its length."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

_MAX_POINTS = 400
_MAX_EVENTS = 200
# These are charted or counted, not listed, because a long run has thousands.
_ROUTINE_EVENTS = ("checkpoint", "eval", "probe", "memory")


class Curve:
    """A value over steps. When there are too many points to draw, neighbours are averaged in ever wider bins."""

    def __init__(self) -> None:
        self._width = 1
        self._bins: dict[int, tuple[int, int, float]] = {}  # a count, a sum of steps and a sum of values

    def add(self, step: int, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        if self._bins.get(step // self._width, ())[:2] == (1, step):
            del self._bins[step // self._width]  # evaluated again after a resume: the later value counts
        self._add_to_bin(step // self._width, 1, step, value)
        while len(self._bins) > _MAX_POINTS:
            narrow, self._bins, self._width = self._bins, {}, 2 * self._width
            for number, sums in narrow.items():
                self._add_to_bin(number // 2, *sums)

    def points(self) -> np.ndarray:
        """Return a row of (step, value) for each bin, in order."""
        means = sorted((steps / count, total / count) for count, steps, total in self._bins.values())
        return np.array(means).reshape(-1, 2)

    def _add_to_bin(self, number: int, count: int, steps: int, total: float) -> None:
        before = self._bins.get(number, (0, 0, 0.0))
        self._bins[number] = before[0] + count, before[1] + steps, before[2] + total


class LogSummary:
    def __init__(self, records: Iterable[dict[str, Any]]) -> None:
        self.last_step: dict[str, Any] | None = None
        self.last_evaluation: dict[str, Any] | None = None
        self.baseline: dict[str, Any] | None = None  # the evaluation before the first step
        self.best_step: int | None = None  # if the run finished on its best weights
        self.earlier_finals: list[int] = []  # the steps of the final weights that `--extend` set aside
        self.seconds, self.examples = 0.0, 0
        self.loss, self.seconds_per_example = Curve(), Curve()
        self.metrics: dict[str, Curve] = defaultdict(Curve)
        self.peaks: dict[str, tuple[int, int]] = {}  # predicted and measured bytes, the latest of each kind
        self.event_counts: Counter[str] = Counter()
        self.recent_events: deque[dict[str, Any]] = deque(maxlen=_MAX_EVENTS)
        for record in records:
            (self._add_event if "event" in record else self._add_step)(record)

    @property
    def earlier_events(self) -> int:
        """The number of events that are too old for `recent_events`."""
        listed = sum(count for name, count in self.event_counts.items() if name not in _ROUTINE_EVENTS)
        return listed - len(self.recent_events)

    def _add_step(self, record: dict[str, Any]) -> None:
        self.last_step = record
        self.loss.add(record["step"], record.get("loss"))
        if (seconds := record.get("seconds")) and (examples := record.get("examples")):
            self.seconds += seconds
            self.examples += examples
            self.seconds_per_example.add(record["step"], seconds / examples)

    def _add_event(self, record: dict[str, Any]) -> None:
        event = record["event"]
        self.event_counts[event] += 1
        if event not in _ROUTINE_EVENTS:
            self.recent_events.append(record)
        if event == "eval":
            self.last_evaluation = record
            self.baseline = self.baseline if record["step"] else record
            for name, value in record["metrics"].items():
                self.metrics[name].add(record["step"], value)
        if event == "best":
            self.best_step = record.get("best_step")
        if event == "extend":
            self.earlier_finals.append(self.best_step or record["step"])
            self.best_step = None
        if record.get("predicted_bytes") and record.get("measured_bytes"):
            kind = f"{record['phase']} probe of {record['examples']}" if event == "probe" else "all of training"
            self.peaks[kind] = record["predicted_bytes"], record["measured_bytes"]
