"""Read trained tensors from `init_from`, and write them to `final/`."""

import shutil
from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lowres.errors import ExitCode, LowresError
from lowres.files.atomic import atomic_write
from lowres.files.locations import shown
from lowres.run.folder import FORMAT_VERSION, RECORD_FILE, WEIGHTS_FILE, ModelRecord, RunFolder
from lowres.run.saved_model import SavedModel
from lowres.train.full_disk import save_when_room
from lowres.train.job import Job


def tensors_of(saved: SavedModel | None) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in saved.tensors()} if saved else {}


def keep_initial_weights(run: RunFolder, parent: SavedModel) -> None:
    """Copy the weights of `init_from` into the run if their own run may replace them."""
    if parent.may_be_replaced:
        write_final(run.initial, parent.record, tensors_of(parent), {})
    elif parent.run != run.initial and run.initial.finished:  # a launch that saved nothing left it
        shutil.rmtree(run.initial.final)


def current_weights(job: Job) -> dict[str, Tensor]:
    """Gather the weights on rank 0, with the frozen ones of `init_from` unchanged. Every rank must call this."""
    engine = job.engine
    writes = engine.rank == 0
    tensors = job.task.options.untrained_tensors() | tensors_of(job.parent) if writes else {}
    for name, parameter in job.trained.items():
        job.control.heartbeat()
        value = engine.full_value(parameter)
        if writes:
            tensors[name] = value.to("cpu", copy=True).contiguous()
    if writes and not all(tensors[name].isfinite().all() for name in job.trained):
        raise LowresError("the last step left weights that are not finite", fix="lower `learning_rate`")
    return tensors | job.buffers() if writes else {}


def save_weights(
    job: Job, step: int, run: RunFolder, record: ModelRecord, tensors: dict[str, Tensor], texts: Mapping[str, str]
) -> None:
    """Save rank 0's tensors as a finished run, waiting for room if the disk is full. Every rank must call this."""

    def write() -> str | None:
        return _try_writing(run, record, tensors, texts) if job.engine.rank == 0 else None

    job.control.update_status(state="finishing")  # writing a large model may outlast the stall timeout
    _raise_if_failed(run, save_when_room(job, step, shown(run.final), write))


def write_final(run: RunFolder, record: ModelRecord, tensors: dict[str, Tensor], texts: Mapping[str, str]) -> None:
    _raise_if_failed(run, _try_writing(run, record, tensors, texts))


def _try_writing(
    run: RunFolder, record: ModelRecord, tensors: dict[str, Tensor], texts: Mapping[str, str]
) -> str | None:
    partial = run.final.with_suffix(".partial")
    try:
        with atomic_write(run.final, partial, durable=True):  # `final` marks the stage as finished
            partial.mkdir(parents=True)
            for name, text in {**texts, RECORD_FILE: record.model_dump_json(indent=2) + "\n"}.items():
                (partial / name).write_text(text, encoding="utf-8")
            save_file(tensors, partial / WEIGHTS_FILE, metadata={"format_version": str(FORMAT_VERSION)})
            # safetensors leaves its file readable by the owner alone.
            shutil.copymode(partial / RECORD_FILE, partial / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        return str(error)
    return None


def _raise_if_failed(run: RunFolder, problem: str | None) -> None:
    if problem:
        fix = "make that folder writable, with room on its disk, and give the command again"
        raise LowresError(
            f"cannot save the weights: {problem}", where=shown(run.final), fix=fix, exit_code=ExitCode.RUN_FAILED
        )
