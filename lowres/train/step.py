"""One step's gradient, and one pass of evaluation."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lowres.data.index import Example, Index
from lowres.train.job import Job
from lowres.train.loading import Step
from lowres.train.survival import surviving

# This rank's micro-batches, each with its part of the step's loss.
Losses = list[tuple[list[Example], Tensor]]


def add_gradient(job: Job, number: int, step: Step) -> Losses:
    """The device is not waited for."""
    task, engine = job.task, job.engine
    # Dropout then depends on the step and the rank, and on nothing that ran before.
    torch.manual_seed(np.random.SeedSequence([job.plan.stage.seed, number, engine.rank]).generate_state(1)[0])
    # Dividing by the whole step's count weights each target the same, however the step is split.
    targets = sum(map(task.count_targets, step.examples))
    losses = []
    for batch, weight, last, _ in step.micro_batches:
        with engine.precision():
            loss = task.loss(engine.model, batch) * (weight / targets)
        engine.backward(loss, last=last)
        losses.append(loss.detach())
        # int8 layers hold their inputs for as long as the graph exists, so it must go before the next is built.
        del loss, batch
    return list(zip(step.parts, losses, strict=True))


@torch.no_grad()
def evaluate(job: Job, index: Index, step: int) -> dict[str, float]:
    engine = job.engine
    engine.model.eval()
    sums: dict[str, Tensor] = {}
    for _, chunk in surviving(job, index.in_chunks, partial(_tally, job), evaluating_at=step):
        sums = {name: tally + sums.get(name, 0) for name, tally in chunk.items()}
    engine.model.train()
    totals = {name: engine.sum_over_ranks(sums[name]) for name in sorted(sums)}
    return {name: (total / count).item() for name, (total, count) in totals.items()}


def _tally(job: Job, _: int, step: Step) -> dict[str, Tensor]:
    engine = job.engine
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64, device=engine.device))
    for batch, weight, *_rest in step.micro_batches:
        with engine.precision():
            for name, tally in job.task.metrics(engine.model, batch).items():
                for running, part in zip(sums[name], tally, strict=True):
                    running.add_(part * weight)
        del batch
    return sums
