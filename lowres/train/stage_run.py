"""Run a stage on one rank, from reading its plan to writing `final/`."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import cast

from torch import nn

from lowres.config.sizes import format_bytes
from lowres.data.batching import Limits
from lowres.device import cuda
from lowres.device.allocations import MemoryReading
from lowres.device.meters import Meter, make_meter, measure_if_cheap
from lowres.engines.base import Engine
from lowres.engines.registry import create_engine
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.plan.plan import Plan
from lowres.run import metrics_log
from lowres.run.checkpoints import Progress
from lowres.run.folder import ACCELERATE_FILE, DEEPSPEED_FILE, PLAN_FILE, read_stored
from lowres.run.lock import locked
from lowres.tasks.protocol import changed_by_training
from lowres.tasks.registry import open_task
from lowres.train.bad_rows import report_skipped
from lowres.train.cache_filling import fill_cache
from lowres.train.checkpoints import OpenCheckpoint, find_checkpoint, restore_optimizer
from lowres.train.control import Control
from lowres.train.evaluation import evaluate
from lowres.train.job import Job
from lowres.train.loop import train
from lowres.train.probe import probe
from lowres.train.reporting import Reporter
from lowres.train.weights import inherited_tensors, save_final


@cuda.cudnn_settings()
def run(plan_file: Path, control: Control) -> Engine:
    plan = read_stored(Plan, plan_file)
    if plan.device == "cuda":  # the cards may be older or newer than the profile's
        plan = plan.for_gpus(cuda.visible_gpus()[: plan.devices])
    if plan.run.finished:
        fix = "choose another `output_dir`"
        raise LowresError("this stage has finished already", where=shown(plan.run.path), fix=fix)
    if plan.steps is None:
        raise LowresError("this plan was made with --no-data", where=shown(plan_file), fix="plan again with the data")
    engine = create_engine(plan)
    meter, is_main = make_meter(engine.device, engine.rank), engine.rank == 0
    with locked(plan.run, "workers") if is_main else nullcontext():
        saved, warnings = find_checkpoint(plan, engine)
        progress = saved.state.progress if saved else Progress()
        if is_main:
            _copy_configs(plan_file.parent, plan.run.path)
            metrics_log.rewind(plan.run.metrics, progress.step)
        with Reporter(plan.run.metrics if is_main else None, plan.steps) as reporter:
            if is_main:
                reporter.trackers.start(plan, progress.step)
            for warning in warnings:
                reporter.event("damaged", progress.step, warning)
            job = _start(plan, engine, meter, reporter, control, saved)
            del saved  # close its files, which checkpoint rotation may soon delete
            _train_and_evaluate(job, progress)
    return engine


def _start(
    plan: Plan, engine: Engine, meter: Meter, reporter: Reporter, control: Control, saved: OpenCheckpoint | None
) -> Job:
    task = open_task(plan.stage, plan.record.lora, plan.record.encoder)
    if cache := task.options.cache(plan):
        fill_cache(cache, plan, engine, reporter)
    model = task.build(plan, engine.device)
    tensors = task.stored_tensors(model)
    trained = {name: it for name, it in tensors.items() if isinstance(it, nn.Parameter) and it.requires_grad}
    values = inherited_tensors(plan) | (saved.weights_for(changed_by_training(tensors)) if saved else {})
    for name in [name for name in values if not isinstance(tensors[name], nn.Parameter)]:
        tensors[name].copy_(values.pop(name))
    engine.start(model, {cast(nn.Parameter, tensors[name]): value for name, value in values.items()}, plan.stage)
    del values, tensors
    reporter.event("start", 0, f"{plan.engine} on {plan.processes} is ready", **engine.facts())
    job = Job(plan, task, engine, trained, meter, reporter, control, Limits(plan.micro_batch_size, plan.budget), model)
    if not plan.only_evaluates:
        probe(job)
    if saved:
        restore_optimizer(job, saved)
    return job


def _train_and_evaluate(job: Job, progress: Progress) -> None:
    plan, control = job.plan, job.control
    if plan.only_evaluates:
        with measure_if_cheap(job.meter):
            evaluate(job, 0)
        return report_skipped(job)
    with control.deferring_stops():
        with measure_if_cheap(job.meter) as reading:
            train(job, progress)
        if control.pause_after:
            return
        if reading:
            _report_memory(job, reading)
        if not plan.eval_data:
            report_skipped(job)
            save_final(job)
            return
    # There is a checkpoint of the last step, so a stop need not wait.
    with measure_if_cheap(job.meter):
        evaluate(job, plan.steps or 0)
    report_skipped(job)
    save_final(job)


def _report_memory(job: Job, reading: MemoryReading) -> None:
    plan, peak = job.plan, job.engine.all_reduce_max(reading.peak)
    predicted = max((plan.memory.phases.get(phase, 0) for phase in ("training", "optimizer step")), default=0) or None
    details = {"predicted_bytes": predicted, "measured_bytes": peak, "reserved_bytes": reading.reserved}
    job.reporter.event("memory", plan.steps or 0, f"tensors peaked at {format_bytes(peak)} in training", **details)


def _copy_configs(source: Path, run_folder: Path) -> None:
    """Copy the configs into the run folder. A command pasted from a dry run reads them from another folder."""
    if source.samefile(run_folder):
        return
    for name in (PLAN_FILE, ACCELERATE_FILE, DEEPSPEED_FILE):
        (run_folder / name).unlink(missing_ok=True)
        if (source / name).exists():
            shutil.copyfile(source / name, run_folder / name)
