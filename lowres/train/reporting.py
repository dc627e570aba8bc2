"""Report training progress: to metrics.jsonl, the progress bar and the trackers."""

import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from lowres.run import metrics_log
from lowres.train.trackers import Trackers

_SECONDS_BETWEEN_LOG_LINES = 10
_STEPS_IN_SPEED = 20


@dataclass(frozen=True)
class StepReport:
    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    examples: int
    seconds: float
    live_bytes: int | None  # held by tensors after the step, if the device measures that


class Reporter:
    """Logs steps and events. On all ranks but rank 0, `metrics` is None and it does nothing."""

    def __init__(self, metrics: Path | None, steps: int) -> None:
        self._metrics = metrics
        self._steps = steps
        self._recent: deque[StepReport] = deque(maxlen=_STEPS_IN_SPEED)
        self._logged_at = -math.inf
        self._unwritten = ""
        self.trackers = Trackers()
        # This prints to stdout, since accelerate pipes stderr. `lowres launch` sends workers' stdout to its stderr.
        self._console = Console(markup=False, highlight=False, soft_wrap=True)
        self._live = metrics is not None and self._console.is_terminal
        self._bar = Progress(
            BarColumn(20), TextColumn("{task.description}"), console=self._console, disable=not self._live
        )
        self._bar_task = self._bar.add_task("starting", total=steps)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()
        if self._metrics and self._unwritten:
            with suppress(OSError):
                metrics_log.append(self._metrics, self._unwritten)
        self.trackers.finish()

    def step(self, report: StepReport) -> None:
        if not self._metrics:
            return
        self._append(self._metrics, asdict(report))
        numbers = {
            f"train/{name}": value for name, value in asdict(report).items() if name != "step" and value is not None
        }
        self.trackers.log(report.step, numbers)
        self._recent.append(report)
        status = self._status(report)
        if self._live:
            self._bar.update(self._bar_task, completed=report.step, description=status)
        else:
            self.progress(status, final=report.step == self._steps)

    def progress(self, status: str, *, final: bool = False) -> None:
        if self._live:
            self._bar.update(self._bar_task, description=status)
        elif self._metrics and (final or time.monotonic() - self._logged_at >= _SECONDS_BETWEEN_LOG_LINES):
            self._logged_at = time.monotonic()
            self._console.print(status)

    def event(self, name: str, step: int, message: str, **details: Any) -> None:
        if self._metrics:
            self._append(self._metrics, {"event": name, "step": step, **details})
            self._console.print(f"step {step}: {message}")

    def _status(self, report: StepReport) -> str:
        seconds = sum(recent.seconds for recent in self._recent)
        speed = sum(recent.examples for recent in self._recent) / seconds
        seconds_left = (self._steps - report.step) * seconds / len(self._recent)
        left = timedelta(seconds=round(min(seconds_left, timedelta(days=timedelta.max.days).total_seconds())))
        return f"step {report.step}/{self._steps}  loss {report.loss:.4f}  {speed:.1f} examples/s  {left} left"

    def _append(self, path: Path, values: dict[str, Any]) -> None:
        """Append a line to the log. If the disk is full, keep the line and write it with a later one."""
        failing = bool(self._unwritten)
        self._unwritten += metrics_log.as_line(values)
        try:
            metrics_log.append(path, self._unwritten)
            self._unwritten = ""
        except OSError as error:
            if not failing:
                self._console.print(f"warning: cannot write {path} for now: {error.strerror}")
