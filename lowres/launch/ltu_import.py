"""Convert an original LTU or LTU-AS checkpoint, named by `init_from`, into a run folder in the cache."""

import hashlib
from dataclasses import replace
from pathlib import Path

from lowres.config.loading import StageFile
from lowres.config.stage import Stage
from lowres.errors import LowresError
from lowres.files import locations
from lowres.files.locations import shown
from lowres.files.stamps import digest, stamps
from lowres.run.folder import ModelRecord, RunFolder, TrainedEncoder
from lowres.run.lock import locked

_NOTE_FILE = "note.txt"
_LOCK_TIMEOUT_SECONDS = 600


def is_external_checkpoint(path: Path) -> bool:
    return path.is_file() or (path / "config.json").is_file()


def with_checkpoint_imported(file: StageFile) -> tuple[StageFile, list[str]]:
    """Import an external `init_from`. Return the stage that starts from the import, and a note on the keys used."""
    stage = file.stage
    if not stage.init_from or not is_external_checkpoint(path := Path(stage.init_from)):
        return file, []
    if not stage.model.architecture:
        raise LowresError(
            f"{shown(path)} is not a run folder, and only LTU and LTU-AS start from other checkpoints",
            key="init_from",
            fix="give the `output_dir` of an earlier stage; a model's folder goes under `model`",
        )
    files = stamps(sorted(path.iterdir()) if path.is_dir() else [path])
    key = digest([stage.model.model_dump(), stage.lora.model_dump(exclude={"rank", "targets"}), *files])
    run = RunFolder(locations.cache() / "imported" / key)
    with locked(run, "launcher", _LOCK_TIMEOUT_SECONDS):
        if not run.finished:
            _import(stage, path, run)
    note = (run.final / _NOTE_FILE).read_text(encoding="utf-8")
    return replace(file, stage=stage.changed(init_from=str(run.path))), [note]


def _import(stage: Stage, path: Path, run: RunFolder) -> None:
    from lowres.models.ltu_checkpoints import read_checkpoint
    from lowres.train.weights import write_final

    tensors, lora, note = read_checkpoint(path, stage)
    content = hashlib.sha256()
    for name in sorted(tensors):
        content.update(name.encode() + tensors[name].numpy().tobytes())
    record = ModelRecord(
        model=stage.model,
        lora=lora,
        encoder=TrainedEncoder(),
        dtype="fp32",
        quantization="none",
        prompt=None,
        max_tokens=stage.data.max_tokens,
        learnt={"imported": content.hexdigest()},
    )
    write_final(run, record, tensors, {_NOTE_FILE: note})
