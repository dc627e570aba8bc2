"""Read trained tensors from `init_from`, and write them to `final/`."""

import shutil

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lowres.errors import ExitCode, LowresError
from lowres.files.atomic import atomic_write
from lowres.files.locations import shown
from lowres.plan.plan import Plan
from lowres.run.folder import FORMAT_VERSION, RECORD_FILE, WEIGHTS_FILE, ModelRecord, RunFolder
from lowres.train.job import Job


def inherited_tensors(plan: Plan) -> dict[str, Tensor]:
    parent = plan.parent
    if parent is None:
        return {}
    # The planner checked these tensors against the model, so they must not have changed since.
    if not parent.finished or parent.read_record().fingerprint != plan.record.learnt["init_from"]:
        raise LowresError(
            "`init_from` is not the finished run that this plan was made for",
            where=shown(parent.path),
            fix="finish that stage, then run `lowres launch` again",
        )
    return load_file(parent.weights)


def save_final(job: Job) -> None:
    save_weights(job, job.plan.run, job.plan.record, {})


def save_weights(job: Job, run: RunFolder, record: ModelRecord, texts: dict[str, str]) -> None:
    """Gather and save the weights, copying frozen ones from `init_from` unchanged. Every rank must call this."""
    engine = job.engine
    writes = engine.rank == 0
    tensors = job.task.options.untrained_tensors() | inherited_tensors(job.plan) if writes else {}
    for name, parameter in job.trained.items():
        job.control.heartbeat()
        value = engine.full_value(parameter)
        if writes:
            tensors[name] = value.to("cpu", copy=True).contiguous()
    job.control.update_status(state="finishing")  # writing a large model may outlast the stall timeout
    if writes:
        if not all(tensors[name].isfinite().all() for name in job.trained):
            raise LowresError("the last step left weights that are not finite", fix="lower `learning_rate`")
        write_final(run, record, tensors | job.buffers(), texts)


def write_final(run: RunFolder, record: ModelRecord, tensors: dict[str, Tensor], texts: dict[str, str]) -> None:
    partial = run.final.with_suffix(".partial")
    try:
        with atomic_write(run.final, partial, durable=True):  # `final` marks the stage as finished
            partial.mkdir(parents=True)
            for name, text in (texts | {RECORD_FILE: record.model_dump_json(indent=2) + "\n"}).items():
                (partial / name).write_text(text, encoding="utf-8")
            save_file(tensors, partial / WEIGHTS_FILE, metadata={"format_version": str(FORMAT_VERSION)})
            # safetensors leaves its file readable by the owner alone.
            shutil.copymode(partial / RECORD_FILE, partial / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise LowresError(
            f"cannot save the weights: {error}",
            where=shown(run.final),
            fix="make room on that disk",
            exit_code=ExitCode.RUN_FAILED,
        ) from error
