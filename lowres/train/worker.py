"""What `accelerate launch` runs on every rank: `python -m lowres.train.worker PLAN`."""

import shutil
import sys
from pathlib import Path

from lowres.config.locations import shown
from lowres.config.run_folder import ACCELERATE_FILE, DEEPSPEED_FILE, PLAN_FILE, read_stored
from lowres.engines.base import Engine
from lowres.engines.selection import join
from lowres.errors import LowresError
from lowres.models.pretrained import quieten_transformers
from lowres.models.tensor_names import by_stored_name
from lowres.plan.plan import Plan
from lowres.tasks.audio_llm import AudioLlmTask
from lowres.train.loop import evaluate_stage, train
from lowres.train.reporting import Reporter
from lowres.train.weights import carried_tensors, save_final


def run(plan_file: Path) -> Engine:
    plan = read_stored(Plan, plan_file)
    if plan.run.finished:
        raise LowresError(
            "this stage has finished already", where=shown(plan.run.path), fix="choose another `output_dir`"
        )
    engine = join(plan)
    if engine.rank == 0:
        _keep_configs(plan_file.parent, plan.run.path)

    task = AudioLlmTask(plan.stage, plan.record.lora)
    model = task.build(plan, engine.device)
    parameters = by_stored_name(model)
    initial = {parameters[name]: value for name, value in carried_tensors(plan).items()}
    engine.start(model, initial, plan.stage.weight_decay, plan.stage.max_grad_norm)
    del initial

    with Reporter(plan.run.metrics if engine.rank == 0 else None, plan.steps) as reporter:
        reporter.event("start", 0, f"{plan.engine} on {plan.world_size} x {plan.device} is ready", **engine.facts())
        train(task, engine, plan, reporter)
        # Saving comes first, so that a fault in the evaluation data cannot cost the training.
        save_final(plan, engine, parameters)
        evaluate_stage(task, engine, plan, reporter)
    return engine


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
    try:
        run(Path(sys.argv[1])).close()
    except LowresError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
