"""Evaluate on `data.eval`, in chunks that are split among the ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowres.data.batching import Limits
from lowres.data.index import Example, Index
from lowres.data.predictions import with_columns
from lowres.data.row_columns import columns_of, group_by_columns
from lowres.errors import counted
from lowres.files.locations import shown
from lowres.run import metrics_log
from lowres.scoring.scorer import Scorer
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
    everything, groups = np.arange(len(index)), group_by_columns(index, plan.scored_by)
    sums: list[dict[str, Tensor]] = []
    scorer, answered = None, np.full(len(index), -1)
    job.engine.model.eval()
    with torch.no_grad():
        if "loss" in (*spec.metrics, spec.best) and index.column("targets").any():
            # The job is copied, so that an OOM here does not make training's micro-batches smaller.
            copy = replace(job)
            sums = [_forward_sums(copy, index, rows, step) for rows in groups.values() or [everything]]
        if (predictor := job.task.options.predictor) and predictor.max_rows:
            generating = replace(job, limits=Limits(plan.answers_at_a_time, None))
            scorer, answered = _generate(generating, predictor, index, step)
    job.engine.model.train()

    def results(rows: np.ndarray, sums: Sequence[dict[str, Tensor]]) -> tuple[dict[str, float], dict[str, Any]]:
        totals = {name: torch.stack([it[name] for it in sums]).sum(0) for name in (sums[0] if sums else ())}
        metrics = {name: (total / count).item() for name, (total, count) in totals.items()}
        scored = answered[rows][answered[rows] >= 0]  # a clip that has gone bad has no answer
        if not (scorer and len(scored)):
            return metrics, {"rows": len(rows)}
        return metrics | scorer.scores(scored), {"rows": len(scored)} | scorer.counts(scored)

    metrics, details = results(everything, sums)
    if scorer and job.engine.rank == 0:
        details["intervals"] = scorer.intervals()
    for at, (value, rows) in enumerate(groups.items()):
        own_metrics, own_details = results(rows, sums[at : at + 1])
        details.setdefault("by", {})[value] = own_details | own_metrics
    job.reporter.trackers.log(step, {f"eval/{name}": value for name, value in metrics.items()})
    # The baseline never counts as the best: it is what training is compared with.
    is_best = bool(spec.steps and step and keep_if_best(job, step, metrics))
    job.reporter.event("eval", step, _summary(job, metrics, details, is_best=is_best), metrics=metrics, **details)


def _summary(job: Job, metrics: dict[str, float], details: dict[str, Any], *, is_best: bool) -> str:
    summary = "on `data.eval`, " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
    if cut := details.get("cut_answers"):
        summary += f" ({cut:,} of {counted(details['rows'], 'answer')} cut at the token limit)"
    if is_best:
        summary += f"; the best {job.plan.stage.eval.best} so far, kept in {shown(job.plan.run.best.path)}"
    if not_finite := [name for name, value in metrics.items() if not math.isfinite(value)]:
        summary += f"; warning: the {' and '.join(not_finite)} is not finite, so check the rows of `data.eval`"
    return summary


def _forward_sums(job: Job, index: Index, rows: np.ndarray, step: int) -> dict[str, Tensor]:
    """Return each forward metric's total and count over these rows and all ranks."""
    sums: dict[str, Tensor] = {}
    chunks = partial(index.in_chunks, among=rows)
    for _, chunk in with_oom_recovery(job, chunks, partial(_sum_metrics, job), evaluating_at=step):
        sums = {name: metric_sum + sums.get(name, 0) for name, metric_sum in chunk.items()}
    return {name: job.engine.all_reduce(sums[name]).cpu() for name in sorted(sums)}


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


def _generate(job: Job, predictor: Predictor[Any], index: Index, step: int) -> tuple[Scorer | None, np.ndarray]:
    """Answer, score and save the rows. Return the scorer, and each example's number there or -1 if it was skipped."""
    rows = np.linspace(0, len(index) - 1, min(len(index), predictor.max_rows)).round().astype(int)

    def chunks(done: int) -> Iterator[list[Example]]:
        return ([{**it, "place": at} for at, it in enumerate(chunk)] for chunk in index.in_chunks(done, rows))

    def predict(_: int, chunk: Step) -> list[tuple[int, dict[str, Any]]]:
        with job.engine.precision(), _heartbeat_per_token(job):
            return [
                (example["place"], record)
                for batch, *_ in chunk.micro_batches
                for example, record in predictor.records(job.engine.model, batch)
            ]

    scorer, answered = predictor.scorer(), np.full(len(index), -1)
    saving, done = job.engine.rank == 0, 0
    for examples, local in with_oom_recovery(job, chunks, predict, evaluating_at=step, predictor=predictor):
        records = []
        for at, record in sorted(job.engine.all_gather_objects(local), key=itemgetter(0)):
            if scorer is not None:
                answered[rows[done + at]] = len(scorer)
                record |= scorer.add(record)
            records.append(with_columns(record, columns_of(examples[at])))
        saving = saving and _save_predictions(job, step, records, first=not done)
        job.reporter.progress(f"answered {(done := done + len(examples)):,} of {len(rows):,} rows")
    return scorer, answered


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
