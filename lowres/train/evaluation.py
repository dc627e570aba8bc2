"""Evaluate on `data.eval`, in chunks that are split among the ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowres.data.batching import Limits
from lowres.data.index import Index
from lowres.files.locations import shown
from lowres.run import metrics_log
from lowres.tasks.protocol import Predictor
from lowres.train.best_weights import keep_if_best
from lowres.train.dataloader import Step
from lowres.train.job import Job
from lowres.train.oom_recovery import with_oom_recovery


def is_due(job: Job, step: int) -> bool:
    every = job.plan.stage.eval.steps
    return job.plan.eval_data is not None and step > 0 and (step == job.plan.steps or bool(every and step % every == 0))


def was_interrupted(job: Job, step: int) -> bool:
    """Whether this step's evaluation is due but not logged. A run saves first, so it may have stopped during it."""
    done = job.engine.rank == 0 and any(
        event["step"] == step for event in metrics_log.events(job.plan.run.metrics, "eval")
    )
    return is_due(job, step) and not job.engine.all_reduce_sum(done)


def evaluate(job: Job, step: int) -> None:
    plan, spec = job.plan, job.plan.stage.eval
    assert plan.eval_data
    index = Index(Path(plan.eval_data.index))
    job.engine.model.eval()
    with torch.no_grad():
        # The job is copied, so that an OOM here does not make training's micro-batches smaller.
        has_loss = "loss" in (*spec.metrics, spec.best) and index.column("targets").any()
        metrics = _forward_metrics(replace(job), index, step) if has_loss else {}
        if (predictor := job.task.options.predictor) and predictor.metrics:
            generating = replace(job, limits=Limits(plan.answers_at_a_time, None))
            metrics |= _generation_metrics(generating, predictor, index, step)
    job.engine.model.train()
    summary = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
    if spec.steps and not plan.only_evaluates and keep_if_best(job, step, metrics):
        summary += f"; the best {spec.best} so far, kept in {shown(plan.run.best.path)}"
    if not_finite := [name for name, value in metrics.items() if not math.isfinite(value)]:
        summary += f"; warning: the {' and '.join(not_finite)} is not finite, so check the rows of `data.eval`"
    job.reporter.trackers.log(step, {f"eval/{name}": value for name, value in metrics.items()})
    job.reporter.event("eval", step, f"on `data.eval`, {summary}", metrics=metrics)


def _forward_metrics(job: Job, index: Index, step: int) -> dict[str, float]:
    sums: dict[str, Tensor] = {}
    for _, chunk in with_oom_recovery(job, index.in_chunks, partial(_sum_metrics, job), evaluating_at=step):
        sums = {name: metric_sum + sums.get(name, 0) for name, metric_sum in chunk.items()}
    totals = {name: job.engine.all_reduce(sums[name]) for name in sorted(sums)}
    return {name: (total / count).item() for name, (total, count) in totals.items()}


def _sum_metrics(job: Job, _: int, step: Step) -> dict[str, Tensor]:
    engine = job.engine
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64, device=engine.device))
    for batch, weight, *_rest in step.micro_batches:
        with engine.precision():
            for name, metric_sum in job.task.metrics(engine.model, batch).items():
                for running, part in zip(sums[name], metric_sum, strict=True):
                    running.add_(part * weight)
        del batch
    return sums


def _generation_metrics(job: Job, predictor: Predictor[Any], index: Index, step: int) -> dict[str, float]:
    def predict(_: int, chunk: Step) -> list[dict[str, Any]]:
        with job.engine.precision(), _heartbeat_per_token(job):
            return [
                record for batch, *_ in chunk.micro_batches for record in predictor.records(job.engine.model, batch)
            ]

    totals: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    saving, done = job.engine.rank == 0, 0
    for examples, local in with_oom_recovery(job, index.in_chunks, predict, evaluating_at=step, predictor=predictor):
        places = {(example["file"], example["row"]): at for at, example in enumerate(examples)}
        records = sorted(job.engine.all_gather_objects(local), key=lambda it: places[it["file"], it["row"]])
        for record in records:
            for name, metric_sum in predictor.score(record).items():
                totals[name] += float(metric_sum.total)
                counts[name] += float(metric_sum.count)
        saving = saving and _save_predictions(job, step, records, first=not done)
        job.reporter.progress(f"answered {(done := done + len(examples)):,} of {len(index):,} rows")
    return {name: total / max(counts[name], 1) for name, total in totals.items()}


def _save_predictions(job: Job, step: int, records: list[dict[str, Any]], *, first: bool) -> bool:
    """Add records to the step's file, and return whether that worked. Training goes on without it."""
    path = job.plan.run.predictions(step)
    try:
        path.parent.mkdir(exist_ok=True)
        if first:
            path.unlink(missing_ok=True)
        metrics_log.append(path, "".join(map(metrics_log.as_line, records)))
    except OSError as error:
        with suppress(OSError):
            path.unlink()  # part of it would pass for the whole
        message = f"warning: cannot save the predictions in {shown(path)}: {error.strerror}"
        job.reporter.event("predictions_failed", step, message, reason=error.strerror)
        return False
    return True


@contextmanager
def _heartbeat_per_token(job: Job) -> Iterator[None]:
    """Send a heartbeat at each embedding lookup, because generating one batch may outlast the stall timeout."""
    with ExitStack() as hooks:
        for module in job.engine.model.modules():
            if isinstance(module, torch.nn.Embedding):
                hooks.enter_context(module.register_forward_hook(lambda *_: job.control.heartbeat(shared=False)))
        yield
