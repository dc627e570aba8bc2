"""One optimizer step, and one pass of evaluation."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lowres.data.batching import MemoryBudget
from lowres.data.index import Index
from lowres.engines.base import Engine, Update
from lowres.tasks.protocol import Task
from lowres.train.loading import Step, load_steps


def train_step(task: Task[Any], engine: Engine, step: Step, learning_rate: float) -> tuple[float, Update]:
    """Returns the mean loss for a target. The device is not waited for until the optimizer needs the gradient."""
    # Dividing by the whole step's count weights each target the same, however the step is split.
    targets = sum(map(task.count_targets, step.examples))
    total = torch.zeros((), device=engine.device)
    for batch, weight, last in step.micro_batches:
        with engine.precision():
            loss = task.loss(engine.model, batch) * (weight / targets)
        engine.backward(loss, last=last)
        total += loss.detach()
        # int8 layers hold their inputs for as long as the graph exists, so it must go before the next is built.
        del loss, batch
    update = engine.step(learning_rate)
    return engine.sum_over_ranks(total).item(), update


@torch.no_grad()
def evaluate(task: Task[Any], engine: Engine, budget: MemoryBudget | None, index: Index) -> dict[str, float]:
    engine.model.eval()
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64, device=engine.device))
    # In lockstep on every engine, so that a rank with no examples still learns the metrics' names.
    for step in load_steps(task, engine, budget, index.in_chunks(), lockstep=True):
        for batch, weight, _ in step.micro_batches:
            with engine.precision():
                for name, tally in task.metrics(engine.model, batch).items():
                    for running, part in zip(sums[name], tally, strict=True):
                        running.add_(part * weight)
            del batch
    engine.model.train()
    totals = {name: engine.sum_over_ranks(sums[name]) for name in sorted(sums)}
    return {name: (total / count).item() for name, (total, count) in totals.items()}
