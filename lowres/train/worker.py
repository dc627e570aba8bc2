"""What `accelerate launch` runs on every rank: `python -m lowres.train.worker PLAN`."""

import shutil
import sys
import warnings
from pathlib import Path

import torch

from lowres.config.locations import shown
from lowres.config.run_folder import ACCELERATE_FILE, DEEPSPEED_FILE, PLAN_FILE, read_stored
from lowres.config.sizes import format_bytes
from lowres.engines.base import Engine
from lowres.engines.meter import make_meter, watching_if_free
from lowres.engines.reading import Reading
from lowres.engines.selection import join
from lowres.errors import LowresError
from lowres.models.pretrained import quieten_transformers
from lowres.models.tensor_names import by_stored_name
from lowres.plan.plan import Plan
from lowres.tasks.audio_llm import AudioLlmTask
from lowres.train.caching import fill_cache
from lowres.train.loop import evaluate_stage, train
from lowres.train.probe import probe
from lowres.train.reporting import Reporter
from lowres.train.weights import carried_tensors, save_final


def run(plan_file: Path) -> Engine:
    plan = read_stored(Plan, plan_file)
    if plan.run.finished:
        raise LowresError(
            "this stage has finished already", where=shown(plan.run.path), fix="choose another `output_dir`"
        )
    if plan.steps is None:
        raise LowresError("this plan was made with --no-data", where=shown(plan_file), fix="make it again without")
    engine = join(plan)
    meter = make_meter(engine.device)
    if engine.rank == 0:
        _keep_configs(plan_file.parent, plan.run.path)

    task = AudioLlmTask(plan.stage, plan.record.lora)
    with Reporter(plan.run.metrics if engine.rank == 0 else None, plan.steps) as reporter:
        if cache := task.cache(plan):
            fill_cache(cache, plan, engine, reporter)
        model = task.build(plan, engine.device)
        parameters = by_stored_name(model)
        initial = {parameters[name]: value for name, value in carried_tensors(plan).items()}
        engine.start(model, initial, plan.stage.weight_decay, plan.stage.max_grad_norm)
        del initial

        reporter.event("start", 0, f"{plan.engine} on {plan.world_size} x {plan.device} is ready", **engine.facts())
        plan = plan.model_copy(update={"budget": probe(task, engine, plan, meter, reporter)})
        with watching_if_free(meter) as reading:
            train(task, engine, plan, reporter)
        if reading:
            _report_memory(plan, engine, reading, reporter)
        # Saving comes first, so that a fault in the evaluation data cannot cost the training.
        save_final(plan, engine, parameters)
        evaluate_stage(task, engine, plan, reporter)
    return engine


def _report_memory(plan: Plan, engine: Engine, reading: Reading, reporter: Reporter) -> None:
    peak = -engine.least_of_ranks(-reading.peak)
    predicted = max((plan.memory.phases.get(phase, 0) for phase in ("training", "optimizer step")), default=0) or None
    details = {"predicted_bytes": predicted, "measured_bytes": peak, "reserved_bytes": reading.reserved}
    reporter.event("memory", plan.steps or 0, f"tensors peaked at {format_bytes(peak)} in training", **details)


def _keep_configs(source: Path, run_folder: Path) -> None:
    """A command pasted from a dry run reads its files from outside the run folder."""
    run_folder.mkdir(parents=True, exist_ok=True)
    if source.samefile(run_folder):
        return
    for name in (PLAN_FILE, ACCELERATE_FILE, DEEPSPEED_FILE):
        (run_folder / name).unlink(missing_ok=True)
        if (source / name).exists():
            shutil.copyfile(source / name, run_folder / name)


def main() -> None:
    quieten_transformers()
    # torch's notice to DeepSpeed, about which the user can do nothing.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    try:
        run(Path(sys.argv[1])).close()
    except LowresError as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError as error:
        fix = "free the device of other programs, or plan for less of it with `--set profile.memory=...`"
        sys.exit(f"error: {LowresError(f'out of memory: {error}', fix=fix)}")


if __name__ == "__main__":
    main()
