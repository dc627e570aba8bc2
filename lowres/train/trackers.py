"""Send the numbers of metrics.jsonl to TensorBoard and Weights & Biases, through accelerate's trackers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lowres.config.stage import Tracker
from lowres.files.stamps import digest
from lowres.plan.plan import Plan


class Trackers:
    def __init__(self) -> None:
        self._started: dict[Tracker, Any] = {}

    def start(self, plan: Plan, resumed_step: int) -> None:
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
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    folder = plan.run.path
    if name == "tensorboard":
        # purge_step hides the steps that were logged after the checkpoint, since they will be logged again.
        return TensorBoardTracker(plan.run.tensorboard.name, folder, purge_step=resumed_step + 1)
    # A resume continues the same W&B run, and --restart begins a new one.
    identity = digest([str(folder), plan.record.fingerprint, len(list(folder.glob("set-aside/*")))])[:16]
    options = {"id": identity, "name": os.environ.get("WANDB_NAME", folder.name), "config": plan.record.learnt}
    return WandBTracker(os.environ.get("WANDB_PROJECT", "lowres"), dir=str(folder), resume="allow", **options)
