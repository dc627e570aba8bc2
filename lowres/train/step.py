"""Compute one step's gradient and learning rate."""

import math

from torch import Tensor

from lowres.config.stage import Stage
from lowres.data.index import Example
from lowres.device.seeding import seed_everything, seed_from
from lowres.train.dataloader import Step
from lowres.train.job import Job

# This rank's micro-batches, each with its part of the step's loss.
Losses = list[tuple[list[Example], Tensor]]


def forward_backward(job: Job, number: int, step: Step) -> Losses:
    """Run forward and backward over this rank's micro-batches, without synchronizing the device."""
    task, engine = job.task, job.engine
    # Dropout then depends on the step and the rank, and on nothing that ran before.
    seed_everything(seed_from(job.plan.stage.seed, number, engine.rank))
    # Dividing by the whole step's count weights each target the same, however the step is split.
    targets = sum(example["targets"] for example in step.examples)
    losses = []
    for batch, weight, last, _ in step.micro_batches:
        with engine.precision():
            loss = task.loss(engine.model, batch) * (weight / targets)
        engine.backward(loss, last=last)
        losses.append(loss.detach())
        # Free these before the next batch is sent to the device and computed.
        del loss, batch
    return list(zip(step.parts, losses, strict=True))


def learning_rate(stage: Stage, step: int, steps: int) -> float:
    """Return the learning rate of `step`, counted from 1. It is never zero, which would waste the step's examples."""
    if step <= stage.warmup_steps:
        return stage.learning_rate * step / stage.warmup_steps
    progress = (step - 1 - stage.warmup_steps) / (steps - stage.warmup_steps)
    share = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return stage.learning_rate * share[stage.schedule]
