"""Open any saved weights: those of a finished run, a checkpoint, an unfinished run, or an export in lowres's format."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lowres.errors import LowresError
from lowres.files.checksums import cached_checksum
from lowres.files.locations import shown
from lowres.files.stamps import stamps
from lowres.run.checkpoints import WEIGHT, Checkpoint, newest_first
from lowres.run.folder import WEIGHTS_FILE, DamagedError, ModelRecord, RunFolder, Shapes, read_stored
from lowres.run.moved import stored_stage

EXPORT_FILE = "lowres.json"


@dataclass(frozen=True, eq=False)
class SavedModel:
    """Trained tensors and their record. The files are held open, so they outlast a running job's cleaning up."""

    path: Path  # the run folder, or the checkpoint
    run: RunFolder
    record: ModelRecord
    files: Mapping[str, tuple[Any, str]]  # for each tensor, its open file and its key there
    stamps: list[Any]

    @classmethod
    def of_files(
        cls, path: Path, run: RunFolder, record: ModelRecord, files: list[Path], prefix: str = ""
    ) -> "SavedModel":
        """Open the tensors whose keys start with `prefix`."""
        found: dict[str, tuple[Any, str]] = {}
        seen = list(stamps(files))
        for file in files:
            try:
                opened = safe_open(file, framework="numpy")
            except (OSError, SafetensorError) as error:
                raise DamagedError(file, str(error)) from error
            found |= {key.removeprefix(prefix): (opened, key) for key in opened.keys() if key.startswith(prefix)}  # noqa: SIM118
        return cls(path, run, record, found, seen)

    @property
    def is_checkpoint(self) -> bool:
        return Checkpoint.is_named(self.path)

    @property
    def is_export(self) -> bool:
        return (self.path / EXPORT_FILE).exists()

    @property
    def may_be_replaced(self) -> bool:
        """Whether its run deletes these weights as it trains on."""
        return self.is_checkpoint or self.run == self.run.home.best

    @property
    def shapes(self) -> Shapes:
        return {name: tuple(file.get_slice(key).get_shape()) for name, (file, key) in self.files.items()}

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, file.get_tensor(key)) for name, (file, key) in sorted(self.files.items()))

    @cached_property
    def checksum(self) -> str:
        """A checksum of the tensors' names and values, however they are stored."""

        def compute() -> str:
            hasher = hashlib.sha256()
            for name, values in self.tensors():
                hasher.update(name.encode())
                hasher.update(np.ascontiguousarray(values).data)
            return hasher.hexdigest()[:32]

        return cached_checksum(["tensors", *self.stamps], compute)


def has_weights(path: Path) -> bool:
    """Whether `path` is a checkpoint, an export, or a run that has finished or has saved a checkpoint."""
    run = RunFolder.of(path)
    if (path / EXPORT_FILE).exists():
        return True
    return path.is_dir() if Checkpoint.is_named(path) else run.finished or bool(newest_first(run))


def open_saved(path: Path, note: Callable[[str], None]) -> SavedModel:
    run = RunFolder.of(path)
    if (path / EXPORT_FILE).exists():
        return _open_export(path)
    if Checkpoint.is_named(path) and path.is_dir():
        return _open_checkpoint(Checkpoint(path), run)
    if run.finished and not Checkpoint.is_named(path):
        return _open_finished(run)
    damaged: dict[Checkpoint, DamagedError] = {}
    # The checkpoints are listed anew each time, because a running job may replace them meanwhile.
    while not Checkpoint.is_named(path) and (left := [it for it in newest_first(run) if it not in damaged]):
        try:
            saved = _open_checkpoint(left[0], run)
        except DamagedError as error:
            damaged[left[0]] = error
            if left[0].path.exists():
                note(f"warning: skipping a checkpoint that is {error.problem}: {shown(left[0].path)}")
            continue
        note(f"the run in {shown(run.path)} has not finished, so its newest checkpoint is used: step {left[0].step}")
        return saved
    raise next(iter(damaged.values()), no_weights_error(path))


def no_weights_error(path: Path, key: str | None = None) -> LowresError:
    if Checkpoint.is_named(path):
        kept = ", ".join(it.path.name for it in newest_first(RunFolder.of(path)))
        fix = f"that run has {kept}" if kept else "check the path"
        return LowresError(f"there is no checkpoint {shown(path)}", key=key, fix=fix)
    fix = "launch that stage first, or list it before this one" if key else "give the `output_dir` of a stage"
    if any(any(path.glob(pattern)) for pattern in ("config.json", "adapter_config.json", "*.bin")):
        fix = "this is a model or an export for other tools; give the `output_dir` of the stage that trained it"
    return LowresError(f"there is no finished run in {shown(path)}, and no checkpoint", key=key, fix=fix)


def _open_export(path: Path) -> SavedModel:
    record = read_stored(ModelRecord, path / EXPORT_FILE)
    record = record.changed(model=record.model.changed(**{key: str(path / key) for key in record.model.sources}))
    return SavedModel.of_files(path, RunFolder(path), record, [path / WEIGHTS_FILE])


def _open_finished(run: RunFolder) -> SavedModel:
    return SavedModel.of_files(run.path, run, run.read_record(), [run.weights])


def _open_checkpoint(checkpoint: Checkpoint, run: RunFolder) -> SavedModel:
    state = checkpoint.read_state()
    record = state.record.at_step(state.progress.step)
    saved = SavedModel.of_files(checkpoint.path, run, record, checkpoint.tensor_files, f"{WEIGHT}/")
    checkpoint.verify()
    if not (state.needs_init_from and record.learnt.get("init_from")):
        return saved
    stages = stored_stage(run), stored_stage(run, prefer_old=True)
    parent = open_parent(state.record, run, [Path(it.init_from) for it in stages if it and it.init_from])
    return replace(saved, files={**parent.files, **saved.files}, stamps=[*parent.stamps, *saved.stamps])


def open_parent(record: ModelRecord, run: RunFolder, named: list[Path]) -> SavedModel:
    """Open the weights that a run began from: its own copy of them, those `named`, or ones set aside there."""
    checksum = record.contents.get("init_from")
    # Runs that were set aside may have the same settings, so only a checksum can tell them apart.
    aside = sorted(RunFolder.of(named[0]).set_aside.glob("*")) if named and checksum else []
    for path in (run.initial.path, *named, *aside):
        with suppress(LowresError):
            saved = open_saved(path, lambda _: None)
            if saved.checksum == checksum if checksum else saved.record.fingerprint == record.learnt["init_from"]:
                return saved
    raise LowresError(
        "the weights of `init_from` that this run begins from are not there",
        where=shown(named[0] if named else run.path),
        fix="finish that stage or put its run back, and give the command again",
    )
