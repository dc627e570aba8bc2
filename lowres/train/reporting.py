"""metrics.jsonl and the progress bar."""

import json
import math
import time
from collections import deque
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from lowres.config.run_folder import FORMAT_VERSION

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


class Reporter:
    """With no `metrics` file it does nothing, as on all ranks but the first."""

    def __init__(self, metrics: Path | None, steps: int) -> None:
        self._metrics = metrics
        self._steps = steps
        self._recent: deque[StepReport] = deque(maxlen=_STEPS_IN_SPEED)
        self._logged_at = -math.inf
        # Standard output, because accelerate pipes standard error. `lowres launch` points it at its own standard error.
        self._console = Console(markup=False, highlight=False, soft_wrap=True)
        self._live = metrics is not None and self._console.is_terminal
        self._bar = Progress(
            BarColumn(20), TextColumn("{task.description}"), console=self._console, disable=not self._live
        )
        self._bar_task = self._bar.add_task("starting", total=steps)

    def __enter__(self) -> Self:
        if self._metrics:
            self._metrics.write_text("")
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def step(self, report: StepReport) -> None:
        if not self._metrics:
            return
        self._append(self._metrics, asdict(report))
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
        left = timedelta(seconds=round((self._steps - report.step) * seconds / len(self._recent)))
        return f"step {report.step}/{self._steps}  loss {report.loss:.4f}  {speed:.1f} examples/s  {left} left"

    @staticmethod
    def _append(path: Path, line: dict[str, Any]) -> None:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_finite(line) | {"format_version": FORMAT_VERSION}) + "\n")


def _finite(value: Any) -> Any:
    """JSON has no NaN, so it is written as null."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
