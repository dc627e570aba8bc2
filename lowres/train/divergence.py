"""Handle a step whose loss or gradient is not finite: skip an fp16 overflow, or stop the run."""

import math
from collections.abc import Sequence

import torch

from lowres.data.index import Example
from lowres.engines.base import Update
from lowres.errors import ExitCode, LowresError, first_few
from lowres.run.checkpoints import Progress
from lowres.train.job import Job
from lowres.train.step import Losses

# After this many, the loss scale has fallen by a factor of 1,000, so the scale is not the cause.
MAX_OVERFLOWS_IN_A_ROW = 10


def check_step(
    job: Job, before: Progress, examples: Sequence[Example], losses: Losses, loss: float, update: Update
) -> Progress:
    """Return the progress after this step, or raise if training has diverged."""
    step = before.step + 1
    if job.plan.dtype == "fp16" and update.skipped:
        after = before.changed(
            step=step, overflows=before.overflows + 1, overflows_running=before.overflows_running + 1
        )
        message = f"fp16 overflowed ({after.overflows} so far): the update is skipped and the loss scale halved"
        job.reporter.event("overflow", step, message, overflows=after.overflows)
        if after.overflows_running < min(MAX_OVERFLOWS_IN_A_ROW, job.plan.steps or 1):
            return after
        problem = f"fp16 overflowed in {after.overflows_running} steps in a row, up to step {step}"
    elif update.skipped or not (math.isfinite(loss) and math.isfinite(update.grad_norm)):
        problem = f"the loss or its gradient is not finite at step {step}"
    else:
        return before.changed(step=step, overflows_running=0)

    rows = [job.task.describe(example) for example in _suspect_examples(job, examples, losses)]
    job.reporter.event("diverged", step, problem, rows=rows)
    job.engine.barrier()  # no rank fails before that line is written
    wider = ", or train in bf16 or fp32" if job.plan.dtype == "fp16" else ""
    raise LowresError(
        f"{problem}, on these rows, which metrics.jsonl lists in full:{first_few(rows)}",
        fix=f"check them, lower `learning_rate` or add `warmup_steps`{wider}; no checkpoint holds this step",
        exit_code=ExitCode.RUN_FAILED,
    )


def _suspect_examples(job: Job, examples: Sequence[Example], losses: Losses) -> list[Example]:
    """Return the examples of all ranks' micro-batches with a non-finite loss, or all examples if there is none."""
    local = {id(example) for part, loss in losses if not loss.isfinite() for example in part}
    marks = torch.tensor([int(id(example) in local) for example in examples], device=job.engine.device)
    marked = job.engine.all_reduce(marks).tolist()
    return [example for example, mark in zip(examples, marked, strict=True) if mark or not any(marked)]
