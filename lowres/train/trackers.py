"""Send the numbers of metrics.jsonl to TensorBoard and Weights & Biases, through accelerate's trackers."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from lowres.config.schema import Schema
from lowres.config.stage import Tracker
from lowres.files.atomic import atomic_write
from lowres.files.stamps import digest
from lowres.plan.plan import Plan
from lowres.run.folder import read_stored

# wandb.init's arguments that have a default in lowres, and the variable by which the user sets each.
_VARIABLES = {"id": "WANDB_RUN_ID", "resume": "WANDB_RESUME", "name": "WANDB_NAME", "dir": "WANDB_DIR"}
# With one of these, wandb chooses the id itself, and refuses a `resume` argument.
_BRANCHING_VARIABLES = ("WANDB_RESUME_FROM", "WANDB_FORK_FROM")


class Trackers:
    def __init__(self) -> None:
        self._started: dict[Tracker, Any] = {}

    def start(self, plan: Plan, resumed_step: int) -> None:
        if not resumed_step and "wandb" not in plan.stage.trackers:
            # Otherwise a resume that turns wandb on would find the id of an earlier run in this folder.
            with suppress(OSError):
                if _record_path(plan).parent.is_dir():
                    _begin_record(plan)
        for name in dict.fromkeys(plan.stage.trackers):
            with self._disabling_on_error(name):
                (tracker := _make(name, plan, resumed_step)).start()
                self._started[name] = tracker

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, tracker in list(self._started.items()):
            with self._disabling_on_error(name):
                tracker.log(values, step=step)

    def finish(self) -> None:
        for name, tracker in list(self._started.items()):
            with self._disabling_on_error(name):
                tracker.finish()

    @contextmanager
    def _disabling_on_error(self, name: Tracker) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._started.pop(name, None)
            print(f"warning: {name} failed, so training goes on without it: {error}", flush=True)


def _make(name: Tracker, plan: Plan, resumed_step: int) -> Any:
    from accelerate.tracking import TensorBoardTracker

    if name == "wandb":
        return _Wandb(plan, resumed_step)
    # purge_step hides the steps that were logged after the checkpoint, since they will be logged again.
    return TensorBoardTracker(plan.run.tensorboard.name, plan.run.path, purge_step=resumed_step + 1)


class _WandbRecord(Schema):
    """The W&B run that a run folder logs to."""

    format_version: Literal[1] = 1
    id: str
    step_offset: int = 0  # the steps that this W&B run had before the stage joined it

    def write(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path, path.with_suffix(".partial")) as partial:
            partial.write_text(self.model_dump_json() + "\n", encoding="utf-8")


class _Wandb:
    """Logs to the W&B run that the user's variables name, or else to the run folder's own."""

    def __init__(self, plan: Plan, resumed_step: int) -> None:
        self._plan, self._resumed_step = plan, resumed_step

    def start(self) -> None:
        from accelerate.tracking import WandBTracker

        plan = self._plan
        known = _known_record(plan) if self._resumed_step else _begin_record(plan)
        defaults = {"name": plan.run.path.name, "dir": str(plan.run.path)}
        if not any(map(os.environ.get, _BRANCHING_VARIABLES)):
            defaults |= {"id": known.id, "resume": "allow"}
        # An argument would override wandb's own variable.
        options = {key: value for key, value in defaults.items() if not os.environ.get(_VARIABLES[key])}
        self._tracker = WandBTracker(os.environ.get("WANDB_PROJECT", "lowres"), config=plan.record.learnt, **options)
        self._tracker.start()
        run = self._tracker.run
        self._offset = known.step_offset
        if run.id != known.id:
            # W&B drops a step that is not past those that it has. In shared mode it numbers the steps itself.
            self._offset = 0 if run.settings.mode == "shared" else max(0, run.step - 1 - self._resumed_step)
        if self._offset:
            print(f"the W&B run {run.id} has earlier steps, so step N is logged as N + {self._offset}", flush=True)
        if run.id != known.id or not _record_path(plan).exists():
            _WandbRecord(id=run.id, step_offset=self._offset).write(_record_path(plan))

    def log(self, values: dict[str, float], step: int) -> None:
        self._tracker.log(values, step=self._offset + step)

    def finish(self) -> None:
        self._tracker.finish()


def _record_path(plan: Plan) -> Path:
    return plan.run.path / "wandb" / "lowres.json"


def _begin_record(plan: Plan) -> _WandbRecord:
    """Give the folder a new id. It is stored at once, so that a resume finds it even if wandb fails to start."""
    _record_path(plan).unlink(missing_ok=True)  # on a full disk, the earlier run's id must still go
    record = _WandbRecord(id=uuid.uuid4().hex[:16])
    record.write(_record_path(plan))
    return record


def _known_record(plan: Plan) -> _WandbRecord:
    """Return the record of a run that is resumed. The first release stored none, and derived the id."""
    path, folder = _record_path(plan), plan.run.path
    if path.exists():
        return read_stored(_WandbRecord, path)
    # wandb's own files still have that id after the folder or the stage has changed. Their folders' names have a date.
    if logs := sorted(path.parent.glob("*run-*/run-*.wandb"), key=lambda log: log.parent.name.removeprefix("offline-")):
        return _WandbRecord(id=logs[-1].stem.removeprefix("run-"))
    fingerprint = plan.record.changed(contents={}).fingerprint
    return _WandbRecord(id=digest([str(folder), fingerprint, len(list(folder.glob("set-aside/*")))])[:16])
