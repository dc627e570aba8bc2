"""Recover from running out of memory (OOM), by redoing the step in smaller micro-batches."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from lowres.data.batching import Limits
from lowres.data.index import Example
from lowres.device import cuda
from lowres.errors import counted
from lowres.run.rank_status import OomReport
from lowres.tasks.protocol import Collator
from lowres.train.bad_rows import GoneBadError, skip_or_stop
from lowres.train.dataloader import MicroBatch, Step, load_steps, prefixes_of
from lowres.train.job import Job
from lowres.train.memory_warnings import fragmentation_warning

R = TypeVar("R")

# The fraction of a failed micro-batch's cost to try next. A restart is slow, so it cuts more.
_AFTER_REDO = 0.75
AFTER_RESTART = 0.5


class RankOomError(Exception):
    """This rank ran out of memory and cannot recover. The launcher restarts the workers within `limits`."""

    def __init__(self, limits: Limits, **details: Any) -> None:
        room = limits.budget.room_bytes if limits.budget else None
        self.report = OomReport(micro_batch_size=limits.max_examples, room_bytes=room, **details)
        super().__init__(f"out of memory on {counted(self.report.examples, 'example')} at step {self.report.step}")


class PeerOomError(Exception):
    """Another rank cannot finish the step. This is raised between collectives, so the ranks can still save."""


def with_oom_recovery(
    job: Job,
    steps: Callable[[int], Iterable[Sequence[Example]]],
    attempt: Callable[[int, Step], R],
    *,
    done: int = 0,
    evaluating_at: int | None = None,
    predictor: Collator[Any] | None = None,
) -> Iterator[tuple[Sequence[Example], R]]:
    """Call `attempt(number, step)` for each step, and yield the step's examples and the result. Retry after an OOM.

    `steps(done)` gives the steps after the first `done`. Without ZeRO an attempt has no collectives, so a rank that
    runs out of memory can redo its share alone.
    """
    engine, training, collator = job.engine, evaluating_at is None, predictor or job.task
    failures: list[int] = []  # the number of examples in each of this step's micro-batches that hit an OOM

    def tracked(step: Step) -> Iterator[MicroBatch]:
        for part in step.parts:
            current[:] = part
            job.control.heartbeat(shared=engine.lockstep)
            yield log_skipped(next(step.micro_batches))

    def log_skipped(micro_batch: MicroBatch) -> MicroBatch:
        for example, error in micro_batch.skipped:
            skip_or_stop(job, example, error, evaluating_at or done + 1)
        return micro_batch

    current: list[Example] = []  # the examples of the micro-batch that is running
    while True:
        # Evaluation is in lockstep on every engine, so that a rank with no examples still learns the metrics' names.
        lockstep = engine.lockstep or not training
        for step in load_steps(job.task, collator, engine, job.limits, steps(done), lockstep=lockstep):
            number = evaluating_at or done + 1
            job.control.heartbeat(shared=not failures, state="working", step=number)
            try:
                result = attempt(number, step._replace(micro_batches=tracked(step)))
            except GoneBadError:
                _sync_oom_status(job, number, failures, gave_up=True)  # so that all ranks save the step before
                raise
            except RuntimeError as error:
                if not cuda.is_out_of_memory(error):
                    raise
                cause = cuda.library_memory_error(error)
                if warning := fragmentation_warning(job.meter.live(), job.meter.reserved()):
                    print(f"step {number}, rank {engine.rank}: {warning}", flush=True)
                failures.append(len(current))
                break
            _sync_oom_status(job, number, failures, gave_up=False)
            failures.clear()
            done += 1
            yield step.examples, result
        else:
            return
        gc.collect()  # the failed pass's tensors are held by its traceback's cycles
        sizes = [job.task.sizes(example) for example in current]
        prefixes = prefixes_of(job.task, current, engine.settings)
        # A CUDA library that failed to allocate may be half initialized, so that needs a new process.
        job.limits = job.limits.reduced(sizes, prefixes, AFTER_RESTART if engine.lockstep or cause else _AFTER_REDO)
        if not engine.lockstep:
            engine.discard_gradients()
            if len(current) > 1 and not cause:
                continue
            cuda.empty_cache()  # saving may need what the allocator holds
            _sync_oom_status(job, number, failures, gave_up=True)
        rows = [job.task.describe(example) for example in current]
        phase = {"step": number, "training": training, "answering": bool(predictor)}
        raise RankOomError(job.limits, examples=len(current), rows=rows, cause=cause, **phase)


def _sync_oom_status(job: Job, step: int, failures: list[int], *, gave_up: bool) -> None:
    """All-gather this step's OOMs, so that rank 0 logs them. Raise PeerOomError if another rank could not recover."""
    if job.engine.lockstep:
        return
    job.control.heartbeat()
    budget = job.limits.budget
    local_room = budget.room_bytes if budget else 0
    local = [len(failures), failures[0] if failures else 0, job.limits.max_examples, local_room, gave_up]
    statuses = job.engine.all_gather(local)
    for rank, (count, examples, most, room, stuck) in enumerate(statuses):
        if count and not stuck:
            failed = counted(examples, "example")
            message = f"rank {rank} ran out of memory on {failed}, and redid its share in smaller parts"
            limits = {"micro_batch_size": most, "room_bytes": room or None}
            job.reporter.event("oom", step, message, rank=rank, examples=examples, tries=count, **limits)
    if not gave_up and any(stuck for *_, stuck in statuses):
        raise PeerOomError
