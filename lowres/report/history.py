"""Read a stage's plan, metrics and events from its run folder. The stage may still be running."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lowres.data.audio import SAMPLE_RATE
from lowres.data.index import Index
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.plan.plan import Plan
from lowres.report.summary import LogSummary
from lowres.run import metrics_log
from lowres.run.folder import PLAN_FILE, RunFolder, read_stored
from lowres.run.moved import stored_stage

_MAX_PREDICTIONS = 20


@dataclass(frozen=True)
class History:
    run: RunFolder  # may differ from the plan's path, if the folder was moved
    plan: Plan
    log: LogSummary

    @classmethod
    def of(cls, run: RunFolder) -> "History":
        if not (run.path / PLAN_FILE).is_file():
            raise LowresError("there is no run here", where=shown(run.path), fix="give a stage's `output_dir`")
        return cls(run, read_stored(Plan, run.path / PLAN_FILE), LogSummary(metrics_log.read(run.metrics)))

    @property
    def name(self) -> str:
        return self.run.path.name

    @property
    def last_step(self) -> int:
        return self.log.last_step["step"] if self.log.last_step else 0

    def clip_seconds(self) -> np.ndarray | None:
        """Return the training clips' lengths, or None if the index was deleted or is on another machine."""
        with suppress(OSError, ValueError, LowresError):
            if self.plan.train_data:
                samples = Index(Path(self.plan.train_data.index)).column("samples")
                return samples[samples > 0] / SAMPLE_RATE
        return None

    def predictions(self) -> list[dict[str, Any]]:
        """Return the first few predictions of the last evaluation."""
        evaluation, found = self.log.last_evaluation, []
        if evaluation and (path := self.run.predictions(evaluation["step"])).exists():
            with path.open("rb") as file:
                for line in islice(file, _MAX_PREDICTIONS):
                    with suppress(ValueError):  # cut short by a kill
                        found.append(json.loads(line))
        return found


def read_histories(runs: Sequence[RunFolder], note: Callable[[str], None]) -> list[History]:
    """Read the runs and their `init_from` ancestors. Each stage comes after those that it started from."""
    found: dict[RunFolder, History] = {}
    for run in runs:
        found |= {history.run: history for history in reversed(list(_lineage(run, note)))}
    return list(found.values())


def _lineage(run: RunFolder, note: Callable[[str], None]) -> Iterator[History]:
    seen = {run}
    while True:
        yield (history := History.of(run))
        stage = stored_stage(run)
        if not (stage and stage.init_from):
            return
        parent = RunFolder.of(Path(stage.init_from))
        began_from = history.plan.record.learnt.get("init_from")
        # A run that began from a checkpoint has a copy of it, and the checkpoint's own run has gone on since.
        matches = run.initial.finished or (parent.finished and parent.read_record().fingerprint == began_from)
        run = parent if (parent.path / PLAN_FILE).exists() else parent.home
        if not matches or run in seen or not (run.path / PLAN_FILE).exists():
            return note(f"{history.name} began from {shown(parent.path)}, which has no log of that run")
        seen.add(run)
