"""Run steps so that running out of memory costs only time."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from lowres.data.batching import Limits
from lowres.data.index import Example
from lowres.device import cuda
from lowres.errors import counted
from lowres.run.rank_status import OomReport
from lowres.tasks.protocol import Collator
from lowres.train.bad_rows import skip_or_stop
from lowres.train.dataloader import MicroBatch, Step, load_steps, prefixes_of
from lowres.train.job import Job
from lowres.train.memory_warnings import fragmentation_warning

R = TypeVar("R")

# The share of a failed micro-batch's cost that is tried next. A restart is dear, so it gives up more.
_AFTER_REDO = 0.75
AFTER_RESTART = 0.5


class RankOomError(Exception):
    """This rank ran out of memory and cannot recover. The launcher restarts the workers within `limits`."""

    def __init__(self, limits: Limits, **facts: Any) -> None:
        room = limits.budget.room_bytes if limits.budget else None
        self.report = OomReport(micro_batch_size=limits.most, room_bytes=room, **facts)
        super().__init__(f"out of memory on {counted(self.report.examples, 'example')} at step {self.report.step}")


class PeerOomError(Exception):
    """Another rank has raised OutOfRoomError. Both are raised between collectives, so the ranks can still save."""


def with_oom_recovery(
    job: Job,
    steps: Callable[[int], Iterable[Sequence[Example]]],
    attempt: Callable[[int, Step], R],
    *,
    done: int = 0,
    evaluating_at: int | None = None,
    predictor: Collator[Any] | None = None,
) -> Iterator[tuple[Sequence[Example], R]]:
    """Each step after the first `done`, and what `attempt` makes of it and its number. `steps` skips as many.

    Without ZeRO an attempt has no collectives, so a rank that runs out of memory can redo its share by itself.
    """
    engine, training, collator = job.engine, evaluating_at is None, predictor or job.task
    failures: list[int] = []  # the sizes of this step's micro-batches that ran out

    def watched(step: Step) -> Iterator[MicroBatch]:
        for part in step.parts:
            in_hand[:] = part
            job.control.beat(shared=engine.lockstep)
            yield reported(next(step.micro_batches))

    def reported(micro_batch: MicroBatch) -> MicroBatch:
        for example, error in micro_batch.left_out:
            skip_or_stop(job, example, error, evaluating_at or done + 1)
        return micro_batch

    in_hand: list[Example] = []
    while True:
        # Evaluation is in lockstep on every engine, so that a rank with no examples still learns the metrics' names.
        lockstep = engine.lockstep or not training
        for step in load_steps(job.task, collator, engine, job.limits, steps(done), lockstep=lockstep):
            number = evaluating_at or done + 1
            job.control.beat(shared=not failures, state="working", step=number)
            try:
                result = attempt(number, step._replace(micro_batches=watched(step)))
            except RuntimeError as error:
                if not cuda.is_out_of_memory(error):
                    raise
                cause = cuda.library_memory_error(error)
                if warning := fragmentation_warning(job.meter.live(), job.meter.reserved()):
                    print(f"step {number}, rank {engine.rank}: {warning}", flush=True)
                failures.append(len(in_hand))
                break
            _compare_notes(job, number, failures, gave_up=False)
            failures.clear()
            done += 1
            yield step.examples, result
        else:
            return
        gc.collect()  # the failed pass's tensors are held by its traceback's cycles
        sizes, prefixes = (
            [job.task.sizes(example) for example in in_hand],
            prefixes_of(job.task, in_hand, engine.settings),
        )
        # A library that has failed to allocate may be left half set up, so only a new process is to be trusted.
        job.limits = job.limits.below(sizes, prefixes, AFTER_RESTART if engine.lockstep or cause else _AFTER_REDO)
        if not engine.lockstep:
            engine.discard_gradients()
            if len(in_hand) > 1 and not cause:
                continue
            cuda.empty_cache()  # saving may need what the allocator holds
            _compare_notes(job, number, failures, gave_up=True)
        rows = [job.task.describe(example) for example in in_hand]
        phase = {"step": number, "training": training, "answering": bool(predictor)}
        raise RankOomError(job.limits, examples=len(in_hand), rows=rows, cause=cause, **phase)


def _compare_notes(job: Job, step: int, failures: list[int], *, gave_up: bool) -> None:
    """The first rank logs for all, and all learn whether the step can be taken."""
    if job.engine.lockstep:
        return
    job.control.beat()
    budget = job.limits.budget
    own = [len(failures), failures[0] if failures else 0, job.limits.most, budget.room_bytes if budget else 0, gave_up]
    notes = job.engine.all_gather(own)
    for rank, (count, examples, most, room, stuck) in enumerate(notes):
        if count and not stuck:
            message = (
                f"rank {rank} ran out of memory on {counted(examples, 'example')}, and redid its share in smaller parts"
            )
            limits = {"micro_batch_size": most, "room_bytes": room or None}
            job.reporter.event("oom", step, message, rank=rank, examples=examples, tries=count, **limits)
    if not gave_up and any(stuck for *_, stuck in notes):
        raise PeerOomError
