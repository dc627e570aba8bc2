"""Before step 1, run the worst batches that the plan foresees, and correct its budget by what they take."""

import gc
from contextlib import nullcontext
from typing import Any

import torch

from lowres.config.sizes import format_bytes
from lowres.data.batching import MemoryBudget
from lowres.engines.base import Engine
from lowres.engines.meter import Meter
from lowres.engines.reading import Reading
from lowres.errors import counted
from lowres.plan.hardware import FRAGMENTATION
from lowres.plan.plan import Plan, ProbeBatch
from lowres.tasks.protocol import Task
from lowres.train.reporting import Reporter


def probe(task: Task[Any], engine: Engine, plan: Plan, meter: Meter, reporter: Reporter) -> MemoryBudget | None:
    """Weights, gradients and buffers are left as they were; the loop seeds each step, so no random state matters."""
    budget = plan.budget
    buffers = [(buffer, buffer.to("cpu", copy=True)) for buffer in engine.model.buffers()]
    # The optimizer's state only appears at the first step.
    ballast = torch.empty(plan.memory.parts.get("optimizer", 0), dtype=torch.uint8, device=engine.device)
    engine.model.train()
    for batch in plan.probes:
        count = min(batch.examples, budget.examples_that_fit(tuple(batch.sizes))) if budget else batch.examples
        tried, reading = _largest_that_runs(task, engine, meter, batch, count, can_shrink=budget is not None)
        if budget:
            room = _room(budget, batch, tried, reading, meter.capacity(), ran_out=tried < count)
            budget = budget.model_copy(update={"room_bytes": engine.least_of_ranks(room)})
        predicted = batch.predicted_bytes if tried == batch.examples else None
        against = f"{format_bytes(predicted)} predicted" if predicted else f"{batch.examples} were planned"
        reporter.event(
            "probe",
            0,
            f"{batch.phase} on {counted(tried, 'example')} took {format_bytes(reading.peak)}; {against}",
            phase=batch.phase,
            examples=tried,
            predicted_bytes=predicted,
            measured_bytes=reading.peak,
        )
    del ballast
    with torch.no_grad():
        for buffer, value in buffers:
            buffer.copy_(value)
    if budget and plan.budget and budget.room_bytes < plan.budget.room_bytes:
        change = f"{format_bytes(plan.budget.room_bytes)} to {format_bytes(max(budget.room_bytes, 0))}"
        reporter.event(
            "budget", 0, f"the room for a micro-batch is lowered from {change}", room_bytes=budget.room_bytes
        )
    return budget


def _largest_that_runs(
    task: Task[Any], engine: Engine, meter: Meter, batch: ProbeBatch, count: int, *, can_shrink: bool
) -> tuple[int, Reading]:
    while True:
        try:
            with meter.watching() as reading:
                _run(task, engine, batch, count)
            return count, reading
        except torch.OutOfMemoryError:
            # Under ZeRO the other ranks are inside a collective, and cannot wait for a second try.
            if engine.lockstep or count == 1 or not can_shrink:
                raise
        gc.collect()  # the failed pass's tensors are held by its traceback's cycles
        count //= 2


def _run(task: Task[Any], engine: Engine, batch: ProbeBatch, count: int) -> None:
    inputs = task.dummy_batch(tuple(batch.sizes), count, engine.settings).to(engine.device)
    training = batch.phase == "training"
    with engine.precision(), nullcontext() if training else torch.no_grad():
        if not training:
            task.metrics(engine.model, inputs)
            return
        loss = task.loss(engine.model, inputs) * 0
    engine.backward(loss, last=False)


def _room(
    budget: MemoryBudget, batch: ProbeBatch, count: int, reading: Reading, capacity: int | None, *, ran_out: bool
) -> int:
    """Never more than was planned."""
    planned = count * budget.cost(tuple(batch.sizes))
    rooms = [float(budget.room_bytes), *([planned + 1] if ran_out else [])]
    if capacity and batch.phase == "training":
        rooms.append(planned * (capacity / FRAGMENTATION - reading.before) / (reading.peak - reading.before))
    return int(min(rooms))
