"""Write and restore checkpoints. Tensors are saved unsharded and by name, so any engine and world size can resume."""

import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor

from lowres.engines.base import Engine
from lowres.engines.zero.deepspeed_internals import full_shape
from lowres.errors import ExitCode, LowresError, first_few
from lowres.files.atomic import atomic_write
from lowres.files.locations import shown
from lowres.plan.plan import Plan
from lowres.run.checkpoints import (
    CHECKPOINTS_KEPT,
    STATE_FILE,
    WEIGHT,
    Checkpoint,
    Progress,
    State,
    checksum,
    newest_first,
)
from lowres.run.folder import FORMAT_VERSION, DamagedError
from lowres.train.full_disk import save_when_room
from lowres.train.job import Job

# The size of one tensor file, and so about the host memory that saving takes.
_FILE_BYTES = 2**30


class OpenCheckpoint:
    """A verified checkpoint, whose tensors are read on demand."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.state = checkpoint.read_state()
        files = [safe_open(path, framework="pt") for path in checkpoint.tensor_files]
        self._files = {key: file for file in files for key in file.keys()}  # noqa: SIM118
        self.moments = {key.partition("/")[0] for key in self._files} - {WEIGHT}

    def weights_for(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Read the saved values of `tensors`. Names and shapes are checked, since a task's code may have changed."""
        stored = {name: self.tensor(name) for name in tensors if f"{WEIGHT}/{name}" in self._files}
        if mismatched := [
            name for name, it in tensors.items() if name not in stored or stored[name].shape != full_shape(it)
        ]:
            problem = f"the model has changed since its checkpoint, in these tensors:{first_few(mismatched)}"
            raise LowresError(problem, fix="undo the change, or launch with --restart")
        return stored

    def tensor(self, name: str, kind: str = WEIGHT) -> Tensor:
        return self._files[f"{kind}/{name}"].get_tensor(f"{kind}/{name}")


def find_checkpoint(plan: Plan, engine: Engine) -> tuple[OpenCheckpoint | None, list[str]]:
    """Open the newest valid checkpoint, and return a warning for each damaged one. Every rank must call this."""
    step, warnings = 0, []
    for checkpoint in newest_first(plan.run) if engine.rank == 0 else ():
        try:
            checkpoint.verify()
            step = checkpoint.step
            break
        except DamagedError as error:
            warnings.append(f"warning: skipping a checkpoint that is {error.problem}: {checkpoint.set_aside()}")
    step = engine.all_reduce_sum(step)
    saved = OpenCheckpoint(Checkpoint.at(plan.run, step)) if step else None
    if saved and (changes := list(plan.changes_since(saved.state.record).values())):
        raise LowresError(
            f"these checkpoints are of a different stage:{first_few(changes)}",
            where=shown(plan.run.path),
            fix="use `lowres launch --restart`, or another `output_dir`",
        )
    return saved, warnings


def restore_optimizer(job: Job, saved: OpenCheckpoint) -> None:
    """Restore the optimizer's state and the loss scale. The engine received the weights when it started."""
    plan, state = job.plan, saved.state
    counters = state.counters
    same_moments = saved.moments == set(plan.optimizer_spec.moments)
    for kind in plan.optimizer_spec.moments if same_moments else ():
        values = ((parameter, saved.tensor(name, kind)) for name, parameter in job.trained.items())
        job.engine.set_moment(kind, values, counters.optimizer_steps)
    if plan.dtype == "fp16" and counters.loss_scale:
        job.engine.set_loss_scale(counters.loss_scale, counters.steps_at_scale)
    changes = [
        f"`{key}` is {getattr(plan, key)} (it was {getattr(state.record, key)})"
        for key in ("dtype", "quantization")
        if getattr(plan, key) != getattr(state.record, key)
    ]
    if not same_moments:
        changes.append(f"{plan.optimizer} starts with no state")
    message = "; ".join(["resumed from this step's checkpoint", *changes])
    job.reporter.event("resume", state.progress.step, message, changes=changes)


def save_checkpoint(job: Job, progress: Progress, *, wait_for_room: bool = False) -> bool:
    """Save a checkpoint, and return whether that worked. A failure keeps the older ones. Every rank must call this."""
    path, save = shown(Checkpoint.at(job.plan.run, progress.step).path), partial(_try_saving, job, progress)
    problem = save_when_room(job, progress.step, path, save) if wait_for_room else save()
    if job.engine.all_reduce_sum(problem is not None):
        message = f"warning: no checkpoint could be written ({problem}); the earlier ones are intact"
        job.reporter.event("checkpoint_failed", progress.step, message, reason=problem)
        return False
    job.reporter.event("checkpoint", progress.step, f"saved {path}")
    return True


def _try_saving(job: Job, progress: Progress) -> str | None:
    """Return why the checkpoint could not be written, on rank 0, or None."""
    engine, run = job.engine, job.plan.run
    counters = engine.counters()
    tensors = _gather_tensors(job, with_moments=counters.optimizer_steps > 0)
    problem = None
    if engine.rank == 0:
        folder = run.checkpoints / "partial"
        needs_parent = bool(job.parent and job.parent.files.keys() - job.trained.keys() - job.buffers().keys())
        try:
            with atomic_write(Checkpoint.at(run, progress.step).path, folder, durable=True):
                folder.mkdir(parents=True)
                (folder / STATE_FILE).touch()
                checksums = {path.name: checksum(path) for path in _write(tensors, folder)}
                state = State(
                    progress=progress,
                    counters=counters,
                    record=job.plan.record,
                    checksums=checksums,
                    needs_init_from=needs_parent,
                )
                (folder / STATE_FILE).write_text(state.model_dump_json(indent=2) + "\n", encoding="utf-8")
                Checkpoint(folder).read_state()
            for old in newest_first(run)[CHECKPOINTS_KEPT:]:
                shutil.rmtree(old.path.rename(folder))  # renamed first, so that a kill leaves no half checkpoint
        except (OSError, SafetensorError, DamagedError) as error:
            problem = str(error)
    for _ in tensors:  # every rank must take part in all the gathers, even after a failure
        pass
    return problem


def _gather_tensors(job: Job, *, with_moments: bool) -> Iterator[tuple[str, Tensor]]:
    engine, parameters = job.engine, list(job.trained.values())
    kinds = {WEIGHT: map(engine.full_value, parameters)}
    moments = {kind: engine.moment(kind, parameters) for kind in job.plan.optimizer_spec.moments if with_moments}
    for kind, values in chain(kinds.items(), moments.items()):
        for name, value in zip(job.trained, values, strict=True):
            job.control.heartbeat()
            # isfinite() on the whole tensor would allocate another tensor of its shape.
            if engine.rank == 0 and not all(end.isfinite() for end in value.aminmax()):
                raise LowresError(
                    f"{kind}/{name} is not finite, so no checkpoint was written",
                    fix="lower `learning_rate`, and launch with --restart",
                    exit_code=ExitCode.RUN_FAILED,
                )
            yield f"{kind}/{name}", value
    untrained = job.task.options.untrained_tensors() if engine.rank == 0 and not job.parent else {}
    yield from ((f"{WEIGHT}/{name}", value) for name, value in (untrained | job.buffers()).items())


def _write(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> Iterator[Path]:
    arrays: dict[str, np.ndarray] = {}
    size = number = 0
    for key, tensor in tensors:
        if size >= _FILE_BYTES:
            yield _write_file(arrays, folder / f"tensors-{number}.safetensors")
            arrays, size, number = {}, 0, number + 1
        arrays[key] = tensor.detach().cpu().numpy().copy()
        size += tensor.nbytes
    yield _write_file(arrays, folder / f"tensors-{number}.safetensors")


def _write_file(arrays: dict[str, np.ndarray], path: Path) -> Path:
    save_file(arrays, path, metadata={"format_version": str(FORMAT_VERSION)})
    shutil.copymode(path.with_name(STATE_FILE), path)  # safetensors leaves it readable by the owner alone
    with safe_open(path, framework="numpy") as file:
        if not all(np.array_equal(file.get_tensor(key), value) for key, value in arrays.items()):
            raise DamagedError(path, "what was read back differs from what was written")
    return path
