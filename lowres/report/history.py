"""Read a stage's plan, metrics and events from its run folder. The stage may still be running."""

import json
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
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
from lowres.run.folder import BEST_FILE, PLAN_FILE, RunFolder, read_stored
from lowres.run.moved import stored_stage


@dataclass(frozen=True, eq=False)
class History:
    run: RunFolder  # may differ from the plan's path, if the folder was moved
    name: str  # no other run in the report has it
    plan: Plan
    log: LogSummary
    parent: "History | None"  # the run of `init_from`, if its log is there

    @property
    def last_step(self) -> int:
        return self.log.last_step["step"] if self.log.last_step else 0

    @cached_property
    def best_step(self) -> int | None:
        """The step of the best weights, if the run finished on them."""
        if not (self.run.finished and self.plan.stage.eval.patience):
            return None
        with suppress(OSError, ValueError, KeyError):
            return self.log.best_step or json.loads((self.run.best.final / BEST_FILE).read_bytes())["step"]
        return None

    @cached_property
    def evaluation(self) -> dict[str, Any] | None:
        """The `eval` event of the weights that the run ended with or, if it has not ended, its latest."""
        if not self.best_step:
            return self.log.last_evaluation
        events = (it for it in metrics_log.events(self.run.metrics, "eval") if it["step"] == self.best_step)
        return next(iter(deque(events, maxlen=1)), None)  # a resume may have repeated it

    def predictions(self) -> Iterator[dict[str, Any]]:
        """Yield the records that the `evaluation` saved, if any."""
        if self.evaluation and (path := self.run.predictions(self.evaluation["step"])).is_file():
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError):  # cut short by a kill
                        yield json.loads(line)

    @cached_property
    def parent_step(self) -> int:
        """The step of the parent at which this run's first weights were taken."""
        if not (parent := self.parent):
            return 0
        with suppress(LowresError, KeyError):  # only a checkpoint or a `best` is copied
            return self.run.initial.read_record().learnt["step"]
        # Each `--extend` moved the final weights to the next free number in `set-aside`.
        aside = [path.parent for path in parent.run.set_aside.glob("*/final") if not (path.parent / PLAN_FILE).exists()]
        aside.sort(key=lambda path: (len(path.name), path.name))
        steps = dict(zip(map(RunFolder, reversed(aside)), reversed(parent.log.earlier_finals), strict=False))
        return steps.get(_init_from(self.run) or parent.run, parent.best_step or parent.last_step)

    @property
    def offset(self) -> int:
        """The number of steps that earlier stages had trained this run's first weights for."""
        return self.parent.offset + self.parent_step if self.parent else 0

    @property
    def origin(self) -> str | None:
        """Describe the weights that the run began from, if it has an `init_from`."""
        if self.parent:
            return f"{self.parent.name}, step {self.parent_step:,}"
        return self.plan.stage.init_from and shown(Path(self.plan.stage.init_from))

    def ancestors(self) -> Iterator["History"]:
        if self.parent:
            yield self.parent
            yield from self.parent.ancestors()

    @property
    def clip_speed(self) -> float:
        """The speed of `data.augment.speed` that is nearest to the recorded one."""
        return min(self.plan.stage.data.augment.speed, key=lambda speed: abs(speed - 1))

    def clip_seconds(self) -> np.ndarray | None:
        """Return each training row's length at `clip_speed`, or None if the index is not on this machine."""
        with suppress(OSError, ValueError, LowresError):
            if self.plan.train_data:
                index = Index(Path(self.plan.train_data.index))
                copy = self.plan.stage.data.augment.speed.index(self.clip_speed)
                samples = index.column("samples").reshape(index.copies, -1)[copy]
                return samples[samples > 0] / SAMPLE_RATE
        return None


def read_histories(runs: Sequence[RunFolder], note: Callable[[str], None]) -> list[History]:
    """Read the runs and their `init_from` ancestors. Each stage comes after those that it started from."""
    found: dict[RunFolder, tuple[Plan, RunFolder | None]] = {}

    def add(run: RunFolder, descendants: Collection[RunFolder]) -> None:
        if run in found:
            return
        if not (run.path / PLAN_FILE).is_file():
            raise LowresError("there is no run here", where=shown(run.path), fix="give a stage's `output_dir`")
        plan, seen = read_stored(Plan, run.path / PLAN_FILE), {run, *descendants}
        if parent := _find_parent(run, plan, seen, note):
            add(parent, seen)
        found[run] = plan, parent

    for run in runs:
        add(run, ())
    histories: dict[RunFolder, History] = {}
    for run, (plan, parent) in found.items():
        log = LogSummary(metrics_log.read(run.metrics))
        histories[run] = History(run, _distinct_name(run, found), plan, log, histories[parent] if parent else None)
    return list(histories.values())


def _init_from(run: RunFolder) -> RunFolder | None:
    stage = stored_stage(run)
    return RunFolder.of(Path(stage.init_from)) if stage and stage.init_from else None


def _find_parent(run: RunFolder, plan: Plan, seen: set[RunFolder], note: Callable[[str], None]) -> RunFolder | None:
    if not (named := _init_from(run)):
        return None
    began_from = plan.record.learnt.get("init_from")
    # A run that began from a checkpoint has a copy of it, and the checkpoint's own run has gone on since.
    matches = run.initial.finished or (named.finished and named.read_record().fingerprint == began_from)
    parent = named if (named.path / PLAN_FILE).exists() else named.home
    if matches and parent not in seen and (parent.path / PLAN_FILE).exists():
        return parent
    note(f"{shown(run.path)} began from {shown(named.path)}, which has no log of that run")
    return None


def _distinct_name(run: RunFolder, runs: Collection[RunFolder]) -> str:
    """Return the shortest end of the run's path that no other run's path has."""
    parts, others = run.path.parts, [it.path.parts for it in runs if it != run]
    lengths = (count for count in range(1, len(parts)) if all(it[-count:] != parts[-count:] for it in others))
    return str(Path(*parts[-next(lengths, len(parts)) :]))
