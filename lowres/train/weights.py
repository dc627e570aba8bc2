"""Trained tensors: carried in from `init_from`, and written to `final/`."""

import os
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lowres.config.locations import shown
from lowres.config.run_folder import FORMAT_VERSION, RECORD_FILE, WEIGHTS_FILE
from lowres.errors import ExitCode, LowresError
from lowres.plan.plan import Plan
from lowres.train.job import Job


def carried_tensors(plan: Plan) -> dict[str, Tensor]:
    parent = plan.parent
    if parent is None:
        return {}
    # The planner matched the tensors with this model, so they must be the ones that it saw.
    if not parent.finished or parent.read_record().fingerprint != plan.record.learnt["init_from"]:
        raise LowresError(
            "`init_from` is not the finished run that this plan was made for",
            where=shown(parent.path),
            fix="finish that stage, then run `lowres launch` again",
        )
    return load_file(parent.weights)


def save_final(job: Job) -> None:
    """Every rank calls it. Tensors that this stage left frozen go on exactly as they came."""
    plan, engine = job.plan, job.engine
    writes = engine.rank == 0
    tensors = carried_tensors(plan) if writes else {}
    for name, parameter in job.trained.items():
        job.control.beat()
        value = engine.full_value(parameter)
        if writes:
            tensors[name] = value.to("cpu", copy=True).contiguous()
    job.control.tell(state="finishing")  # writing a large model may take longer than a stall
    if not writes:
        return
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise LowresError("the last step left weights that are not finite", fix="lower `learning_rate`")
    # `final` marks the stage as finished, so it appears whole or not at all.
    partial = plan.run.final.with_suffix(".partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        (partial / RECORD_FILE).write_text(plan.record.model_dump_json(indent=2) + "\n", encoding="utf-8")
        save_file(tensors, partial / WEIGHTS_FILE, metadata={"format_version": str(FORMAT_VERSION)})
        # safetensors leaves its file readable by the owner alone.
        shutil.copymode(partial / RECORD_FILE, partial / WEIGHTS_FILE)
        for path in partial.iterdir():
            flush(path)
        partial.rename(plan.run.final)
    except (OSError, SafetensorError) as error:
        raise LowresError(
            f"cannot save the weights: {error}",
            where=shown(partial),
            fix="make room on that disk",
            exit_code=ExitCode.RUN_FAILED,
        ) from error


def flush(path: Path) -> None:
    """A file, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
