"""The training loop."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from lowres.config.stage import Stage
from lowres.data.index import Example, Index
from lowres.data.order import epoch_at, steps_of
from lowres.errors import ExitCode, LowresError
from lowres.files.locations import shown
from lowres.run.checkpoints import Progress
from lowres.train.bad_rows import GoneBadError
from lowres.train.best_weights import count_evaluation, is_out_of_patience
from lowres.train.checkpoints import save_checkpoint
from lowres.train.control import Stopped
from lowres.train.divergence import check_step
from lowres.train.evaluation import evaluate, is_due, was_interrupted
from lowres.train.job import Job
from lowres.train.memory_warnings import LeakDetector
from lowres.train.oom_recovery import PeerOomError, RankOomError, with_oom_recovery
from lowres.train.reporting import StepReport
from lowres.train.speed_check import SpeedCheck
from lowres.train.step import forward_backward, learning_rate


def train(job: Job, progress: Progress, saver: "Saver") -> Progress:
    """Train from `progress` until the last step, the end of `eval.patience`, or a pause that the launcher asked for."""
    plan, engine = job.plan, job.engine
    assert plan.train_data
    assert plan.steps
    index, leaks, speed = Index(Path(plan.train_data.index)), LeakDetector(), SpeedCheck(plan, job.reporter)
    examples_by_step = partial(_examples_by_step, plan.stage, index)
    steps = with_oom_recovery(job, examples_by_step, partial(forward_backward, job), done=progress.step)
    engine.model.train()
    try:
        if 0 < progress.step < plan.steps:
            progress = _evaluate_between_steps(job, progress, saver, again=False)
            if is_out_of_patience(job, progress):
                return progress
        started = time.perf_counter()
        for examples, losses in steps:
            rate = learning_rate(plan.stage, progress.step + 1, plan.steps)
            update = engine.step(rate)
            total = sum((loss for _, loss in losses), torch.zeros((), device=engine.device))
            loss, seconds = engine.all_reduce(total).item(), time.perf_counter() - started
            live = job.meter.live()
            job.reporter.step(StepReport(progress.step + 1, loss, update.grad_norm, rate, len(examples), seconds, live))
            speed.add(progress.step + 1, len(examples), seconds)
            progress = check_step(job, progress, examples, losses, loss, update)
            if warning := leaks.warning(live):
                job.reporter.event("leak", progress.step, warning)
            saver.after_step(progress)
            if progress.step == job.control.pause_after:
                break
            if is_due(job, progress.step) and progress.step < plan.steps:
                counted = _evaluate_between_steps(job, progress, saver)
                if is_out_of_patience(job, counted):
                    break
                progress = counted
            started = time.perf_counter()
    except (RankOomError, GoneBadError, PeerOomError):
        # Under ZeRO the other ranks are inside a collective, so they cannot save.
        if not engine.lockstep:
            saver.save(progress, wait_for_room=True)
        raise
    return progress


def _examples_by_step(stage: Stage, index: Index, done: int) -> Iterator[list[Example]]:
    """Yield the examples of each step after `done`. Their `step` and `epoch` are for a task to seed its noise."""
    for number, positions in enumerate(steps_of(stage, index, done), done + 1):
        when = {"step": number, "epoch": epoch_at(number, stage, index)}
        yield [{**example, **when} for example in index.take(positions)]


def _evaluate_between_steps(job: Job, progress: Progress, saver: "Saver", *, again: bool = True) -> Progress:
    """Evaluate if that is due, and count the result. Without `again`, an evaluation that is logged is not repeated."""
    if due := is_due(job, progress.step):
        with job.control.deferring_stops(not saver.has_saved(progress)):
            if again or was_interrupted(job, progress.step):
                evaluate(job, progress.step)
    return count_evaluation(job, progress, evaluated=due)


class Saver:
    """Decides after each step, together with all ranks, whether to save a checkpoint and whether to stop."""

    def __init__(self, job: Job, start: Progress) -> None:
        self._job = job
        self._saved_step = start.step
        self._tried_at = time.monotonic()

    def after_step(self, progress: Progress) -> None:
        job, step = self._job, progress.step
        plan, control = job.plan, job.control
        asked, control.save_requested = control.save_requested, False
        timed = time.monotonic() - self._tried_at >= 60 * plan.stage.save_minutes
        # Signals and clocks differ between ranks, so the ranks must agree.
        stop, wanted = map(max, zip(*job.engine.all_gather([control.stop_signal, asked or timed]), strict=True))
        due = plan.stage.save_steps and step % plan.stage.save_steps == 0
        # Save before evaluating, so that a failure in evaluation loses no training. --extend needs the last step.
        due = due or step in (control.pause_after, plan.steps) or is_due(job, step)
        saved = (stop or wanted or due) and self.save(progress, wait_for_room=bool(stop))
        if stop and saved:
            raise Stopped(stop)
        if stop:
            raise LowresError(
                "stopped, and no checkpoint could be written",
                where=shown(plan.run.checkpoints),
                fix="make that folder writable; the same command resumes from the last good one",
                exit_code=ExitCode.RUN_FAILED,
            )

    def has_saved(self, progress: Progress) -> bool:
        return self._saved_step == progress.step

    def save(self, progress: Progress, *, wait_for_room: bool = False) -> bool:
        if progress.step > self._saved_step and save_checkpoint(self._job, progress, wait_for_room=wait_for_room):
            self._saved_step = progress.step
        self._tried_at = time.monotonic()
        return self.has_saved(progress)
