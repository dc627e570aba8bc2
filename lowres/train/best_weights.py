"""Keep the weights that evaluate best, and stop a run that no longer improves."""

import json
import math
from typing import Any

from lowres.files.locations import shown
from lowres.run import metrics_log
from lowres.run.checkpoints import Progress
from lowres.run.folder import BEST_FILE, PLAN_FILE
from lowres.run.own_files import set_best_aside
from lowres.run.saved_model import open_saved
from lowres.train.job import Job
from lowres.train.weights import current_weights, save_weights, tensors_of


def _best_so_far(job: Job) -> dict[str, Any]:
    """Return the best weights' step and metrics, on rank 0. Other ranks may not see its files yet."""
    path = job.plan.run.best.final / BEST_FILE
    return json.loads(path.read_bytes()) if job.engine.rank == 0 and path.exists() else {}


def set_aside_if_not_comparable(job: Job, step: int) -> None:
    """Start the search for the best weights anew if the dev set or its scoring has changed on a resume."""
    plan, kept = job.plan, _best_so_far(job)
    if not (kept and plan.eval_data and plan.stage.eval.steps):
        return
    content = plan.run.best.read_record().contents.get("data.eval")
    same_rows = (
        content == plan.record.contents.get("data.eval") if content else kept["data"] == plan.eval_data.fingerprint
    )
    same_text = plan.stage.eval.best == "loss" or kept.get("normalizer", "default") == plan.stage.eval.normalizer
    if not (same_rows and same_text and plan.stage.eval.best in kept["metrics"]):
        folder = shown(set_best_aside(plan.run))
        message = f"the best weights so far were scored on other rows or by another metric, and are now in {folder}"
        job.reporter.event("best", step, message, set_aside=folder)


def _best_step(job: Job) -> int:
    return job.engine.all_reduce_sum(_best_so_far(job).get("step", 0))


def keep_if_best(job: Job, step: int, metrics: dict[str, float]) -> bool:
    plan, metric = job.plan, job.plan.stage.eval.best
    before = _best_so_far(job).get("metrics", {}).get(metric)
    sign = -1 if metric in job.task.options.higher_is_better else 1
    better = math.isfinite(metrics[metric]) and (before is None or sign * metrics[metric] < sign * before)
    if not job.engine.all_reduce_sum(better and job.engine.rank == 0):
        return False
    data = plan.eval_data and plan.eval_data.fingerprint
    texts = {
        BEST_FILE: metrics_log.as_line(
            {"step": step, "metrics": metrics, "data": data, "normalizer": plan.stage.eval.normalizer}
        ),
        PLAN_FILE: plan.model_dump_json(indent=2),
    }
    save_weights(job, step, plan.run.best, plan.record.at_step(step), current_weights(job), texts)
    return True


def count_evaluation(job: Job, progress: Progress, *, evaluated: bool) -> Progress:
    """Return the progress with this step's evaluation, if it had one, counted towards `eval.patience`."""
    is_best = not 0 < _best_step(job) < progress.step  # with no best weights yet, there are none to finish on
    return progress.changed(evaluations_since_best=0 if is_best else progress.evaluations_since_best + evaluated)


def is_out_of_patience(job: Job, progress: Progress) -> bool:
    return progress.evaluations_since_best >= (job.plan.stage.eval.patience or math.inf)


def save_final(job: Job, step: int) -> None:
    """Finish the run after this step: on its best weights if it has an `eval.patience`, and else on its last."""
    plan, spec = job.plan, job.plan.stage.eval
    record, early = plan.record, step < (plan.steps or 0)
    if early:
        record = record.changed(stopped_by_patience=spec.patience)
        message = f"stopping early: the {spec.best} has not improved, and `eval.patience` is {spec.patience}"
        job.reporter.event("early_stop", step, message)
    if spec.patience and (best := _best_step(job)):
        job.reporter.event("best", step, f"finishing on the best weights, those of step {best}", best_step=best)
        job.control.update_status(state="finishing")
        tensors = tensors_of(open_saved(plan.run.best.path, print)) if job.engine.rank == 0 else {}
    else:
        tensors = current_weights(job)
    save_weights(job, step, plan.run, record, tensors, {})
