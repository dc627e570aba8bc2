"""Run a stage on one rank, from reading its plan to writing `final/`."""

import uuid
from contextlib import nullcontext
from pathlib import Path
from typing import cast

from torch import nn

from lowres.config.sizes import format_bytes
from lowres.data.batching import Limits
from lowres.data.recording_tables import join_tables
from lowres.device import cuda
from lowres.device.allocations import MemoryReading
from lowres.device.meters import Meter, make_meter, measure_if_cheap
from lowres.engines.base import Engine
from lowres.engines.registry import create_engine
from lowres.errors import LowresError
from lowres.files.atomic import write_errors
from lowres.files.locations import shown
from lowres.plan.plan import Plan
from lowres.run import metrics_log
from lowres.run.base_models import local_contents
from lowres.run.checkpoints import Progress
from lowres.run.folder import ACCELERATE_FILE, DEEPSPEED_FILE, PLAN_FILE, read_stored
from lowres.run.lock import locked
from lowres.run.own_files import require_no_clash, set_final_aside, write_configs
from lowres.run.saved_model import SavedModel, open_parent
from lowres.tasks.protocol import changed_by_training
from lowres.tasks.registry import reopen_task
from lowres.train.bad_rows import report_skipped
from lowres.train.best_weights import save_final, set_aside_if_not_comparable
from lowres.train.cache_filling import fill_cache
from lowres.train.checkpoints import OpenCheckpoint, find_checkpoint, restore_optimizer
from lowres.train.control import Control
from lowres.train.evaluation import evaluate
from lowres.train.job import Job
from lowres.train.loop import Saver, train
from lowres.train.overlap_check import check_overlap
from lowres.train.probe import probe
from lowres.train.reporting import Reporter
from lowres.train.weights import keep_initial_weights, tensors_of


@cuda.cudnn_settings()
def run(plan_file: Path, control: Control) -> Engine:
    plan = read_stored(Plan, plan_file)
    if plan.device == "cuda":  # the cards may be older or newer than the profile's
        plan = plan.for_gpus(cuda.visible_gpus()[: plan.devices])
    if plan.run.finished and not plan.goes_on_from(plan.run.read_record()):
        fix = "choose another `output_dir`"
        raise LowresError("this stage has finished already", where=shown(plan.run.path), fix=fix)
    if plan.steps is None:
        raise LowresError("this plan was made with --no-data", where=shown(plan_file), fix="plan again with the data")
    engine = create_engine(plan)
    meter, is_main = make_meter(engine.device, engine.rank), engine.rank == 0
    with locked(plan.run, "workers") if is_main else nullcontext():
        if is_main:
            require_no_clash(plan.run, ())
            _require_planned_models(plan)
        parent = open_parent(plan.record, plan.run, [Path(plan.stage.init_from)]) if plan.stage.init_from else None
        plan = plan.starting_from(parent)
        saved, warnings = find_checkpoint(plan, engine)
        progress = saved.state.progress if saved else Progress()
        plan = plan.changed(record=plan.record.changed(run_id=saved.state.record.run_id if saved else uuid.uuid4().hex))
        reopened = _prepare_folder(plan, plan_file.parent, parent, progress.step) if is_main else None
        with Reporter(plan.run.metrics if is_main else None, plan.steps or 0) as reporter:
            if is_main:
                reporter.trackers.start(plan, progress.step)
            for warning in warnings:
                reporter.event("damaged", progress.step, warning)
            if reopened:
                reporter.event("extend", progress.step, reopened)
            job = _start(plan, engine, meter, reporter, control, saved, parent)
            del saved  # close its files, which checkpoint rotation may soon delete
            _train_and_evaluate(job, progress)
    return engine


def _start(
    plan: Plan,
    engine: Engine,
    meter: Meter,
    reporter: Reporter,
    control: Control,
    saved: OpenCheckpoint | None,
    parent: SavedModel | None,
) -> Job:
    task = reopen_task(plan.pinned_stage, plan.record)
    if cache := task.options.cache(plan):
        fill_cache(cache, plan, engine, reporter)
    model = task.build(plan, engine.device)
    tensors = task.stored_tensors(model)
    trained = {name: it for name, it in tensors.items() if isinstance(it, nn.Parameter) and it.requires_grad}
    values = tensors_of(parent) | (saved.weights_for(changed_by_training(tensors)) if saved else {})
    for name in [name for name in values if not isinstance(tensors[name], nn.Parameter)]:
        tensors[name].copy_(values.pop(name))
    engine.start(model, {cast(nn.Parameter, tensors[name]): value for name, value in values.items()}, plan.stage)
    del values, tensors
    reporter.event("start", 0, f"{plan.engine} on {plan.processes} is ready", **engine.facts())
    if check := task.options.check_model:
        engine.model.eval()
        with engine.precision():
            check(engine.model, plan, engine.device)
    job = Job(
        plan, task, engine, trained, meter, reporter, control, Limits(plan.micro_batch_size, plan.budget), model, parent
    )
    if not plan.only_evaluates:
        probe(job)
    elif plan.probes:
        check_overlap(job, tuple(plan.probes[0].sizes), 1)
    if saved:
        restore_optimizer(job, saved)
    return job


def _train_and_evaluate(job: Job, progress: Progress) -> None:
    plan, control = job.plan, job.control
    if plan.only_evaluates:
        with measure_if_cheap(job.meter):
            evaluate(job, 0)
        return report_skipped(job, 0)
    set_aside_if_not_comparable(job, progress.step)
    if plan.stage.eval.at_start and not progress.step:
        with measure_if_cheap(job.meter):
            evaluate(job, 0)
    saver = Saver(job, progress)
    with control.deferring_stops():
        with measure_if_cheap(job.meter) as reading:
            progress = train(job, progress, saver)
        if progress.step == control.pause_after:
            return
        if reading:
            _report_memory(job, reading, progress.step)
        # With a checkpoint of the last step, a stop need not wait.
        with control.deferring_stops(not saver.has_saved(progress)):
            if plan.eval_data and progress.step == plan.steps:
                with measure_if_cheap(job.meter):
                    evaluate(job, progress.step)
            report_skipped(job, progress.step)
            save_final(job, progress.step)
            saver.save(progress)  # if the disk was full before, there may be room now


def _report_memory(job: Job, reading: MemoryReading, step: int) -> None:
    plan, peak = job.plan, job.engine.all_reduce_max(reading.peak)
    predicted = max((plan.memory.phases.get(phase, 0) for phase in ("training", "optimizer step")), default=0) or None
    details = {"predicted_bytes": predicted, "measured_bytes": peak, "reserved_bytes": reading.reserved}
    job.reporter.event("memory", step, f"tensors peaked at {format_bytes(peak)} in training", **details)


def _prepare_folder(plan: Plan, configs: Path, parent: SavedModel | None, step: int) -> str | None:
    """Make the run folder ready for the steps after `step`. Return a message if it had finished before."""
    run, message = plan.run, None
    names = [name for name in (PLAN_FILE, ACCELERATE_FILE, DEEPSPEED_FILE) if (configs / name).exists()]
    if run.finished:
        if not step:
            raise LowresError(
                "this run has no usable checkpoint to extend", where=shown(run.path), fix="use `init_from`"
            )
        message = f"the run goes on; its earlier final weights are now in {shown(set_final_aside(run))}"
    if not configs.samefile(run.path):  # a command pasted from a dry run reads them from another folder
        write_configs(run, {name: (configs / name).read_text("utf-8") for name in names})
    if parent and not plan.only_evaluates:
        keep_initial_weights(run, parent)
    with write_errors(run.path, "make room on that disk; the same command resumes"):
        train, evaluation = (data.recordings if data else [] for data in (plan.train_data, plan.eval_data))
        if train:
            join_tables(train, evaluation, run.recordings)
        metrics_log.rewind(run.metrics, step)
    return message


def _require_planned_models(plan: Plan) -> None:
    """A later stage starts hours after it was planned, and a pasted command at any time."""
    now = local_contents(plan.stage)
    if replaced := [key for key in now if ".config" not in key and now[key] != plan.record.contents.get(key, now[key])]:
        problem = f"the weights of `{replaced[0]}` were replaced after this launch was planned"
        raise LowresError(problem, fix="run `lowres launch` again")
