"""The training loop."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowres.data.index import Index
from lowres.data.order import steps_of
from lowres.engines.base import Engine
from lowres.errors import ExitCode, LowresError
from lowres.plan.plan import Plan
from lowres.tasks.protocol import Task
from lowres.train.loading import load_steps
from lowres.train.reporting import Reporter, StepReport
from lowres.train.schedule import learning_rate
from lowres.train.step import evaluate, train_step

# By then the loss scale has fallen a thousandfold, so the scale is not the cause.
MAX_OVERFLOWS_IN_A_ROW = 10


def train(task: Task[Any], engine: Engine, plan: Plan, reporter: Reporter) -> None:
    assert plan.train_data
    assert plan.steps
    stage = plan.stage
    index = Index(Path(plan.train_data.index))
    loader = load_steps(task, engine, plan.budget, map(index.take, steps_of(stage, index)), lockstep=engine.lockstep)
    overflows = 0
    engine.model.train()
    ended = time.perf_counter()
    for step, loaded in enumerate(loader, start=1):
        # Dropout then depends on the step and the rank, and on nothing that ran before.
        torch.manual_seed(np.random.SeedSequence([stage.seed, step, engine.rank]).generate_state(1)[0])
        rate = learning_rate(stage, step, plan.steps)
        loss, update = train_step(task, engine, loaded, rate)
        started, ended = ended, time.perf_counter()
        reporter.step(StepReport(step, loss, update.grad_norm, rate, len(loaded.examples), ended - started))
        if plan.dtype == "fp16" and update.skipped:
            overflows += 1
            reporter.event("overflow", step, "fp16 overflowed: the update is skipped and the loss scale halved")
            if overflows == min(MAX_OVERFLOWS_IN_A_ROW, plan.steps):
                raise _diverged(f"fp16 overflowed in {overflows} steps running, up to step {step}", plan)
        elif update.skipped or not (math.isfinite(loss) and math.isfinite(update.grad_norm)):
            raise _diverged(f"the loss or its gradient is not finite at step {step}", plan)
        else:
            overflows = 0


def evaluate_stage(task: Task[Any], engine: Engine, plan: Plan, reporter: Reporter) -> None:
    if plan.eval_data and plan.steps:
        metrics = evaluate(task, engine, plan.budget, Index(Path(plan.eval_data.index)))
        summary = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        reporter.event("eval", plan.steps, f"on `data.eval`, {summary}", metrics=metrics)


def _diverged(problem: str, plan: Plan) -> LowresError:
    wider = ", or train in bf16 or fp32" if plan.dtype == "fp16" else ""
    return LowresError(
        problem, fix=f"lower `learning_rate` or add `warmup_steps`{wider}", exit_code=ExitCode.RUN_FAILED
    )
