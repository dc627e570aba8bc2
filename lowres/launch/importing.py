"""Convert an `init_from` that lowres did not train into a run folder in the cache.

It may be a peft adapter, or an original LTU or LTU-AS checkpoint.
"""

import hashlib
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowres.config.loading import StageFile
from lowres.config.stage import Stage
from lowres.errors import LowresError
from lowres.files import locations
from lowres.files.locations import shown
from lowres.files.stamps import digest, stamps
from lowres.libraries import heavy_imports
from lowres.run.base_models import model_identity
from lowres.run.folder import ModelRecord, RunFolder, TrainedEncoder
from lowres.run.lock import locked

if TYPE_CHECKING:
    from torch import Tensor

_NOTE_FILE = "note.txt"
_LOCK_TIMEOUT_SECONDS = 600
_RECORD_VERSION = 5  # earlier imports of LTU-AS lack `needs_transcript`
# The tensors, the fields of the record that describe them, and a note for the user.
_Read = tuple[dict[str, "Tensor"], dict[str, Any], str]


def is_adapter(path: Path) -> bool:
    return (path / "adapter_config.json").is_file()


def is_external_checkpoint(path: Path) -> bool:
    return _may_be_ltus(path) or is_adapter(path)


def _may_be_ltus(path: Path) -> bool:
    return path.is_file() or (path / "config.json").is_file()


def with_checkpoint_imported(file: StageFile, *, download: bool = False) -> tuple[StageFile, list[str]]:
    """Import an external `init_from`. Return the stage that starts from the import, and a note on the keys used."""
    stage = file.stage
    if not stage.init_from or not is_external_checkpoint(path := Path(stage.init_from)):
        return file, []
    read: Callable[[Path, Stage], _Read]
    takes_adapters = not (stage.task or stage.model.codec)
    used: object  # what else the result depends on
    if stage.model.architecture and _may_be_ltus(path):
        read, used = _read_ltu, [stage.lora.model_dump(exclude={"rank", "targets"}), _RECORD_VERSION]
    elif is_adapter(path) and takes_adapters:
        read = partial(_read_adapter, download=download)
        used = stage.model.pretrained and model_identity(stage.model.pretrained)
    else:
        raise LowresError(
            f"{shown(path)} is not a run folder, and only LTU and LTU-AS start from other checkpoints",
            key="init_from",
            fix="give the `output_dir` of an earlier stage"
            + ", or the folder of a peft adapter; a model's folder goes under `model`" * takes_adapters,
        )
    files = stamps(sorted(path.iterdir()) if path.is_dir() else [path])
    run = RunFolder(locations.cache() / "imported" / digest([stage.model.model_dump(), used, *files]))
    with locked(run, "launcher", _LOCK_TIMEOUT_SECONDS):
        if not run.finished:
            _write(run, stage, *read(path, stage))
    note = (run.final / _NOTE_FILE).read_text(encoding="utf-8")
    usable = [f"to answer with it as it is: lowres generate {shlex.quote(str(run.path))} CLIP --prompt TEXT"]
    return replace(file, stage=stage.changed(init_from=str(run.path))), [note, *usable * path.is_file()]


def _read_ltu(path: Path, stage: Stage) -> _Read:
    from lowres.models.ltu_checkpoints import read_checkpoint

    tensors, lora, note = read_checkpoint(path, stage)
    needs_transcript = stage.model.architecture == "ltu-as"
    fields = {"model": stage.model, "lora": lora, "encoder": TrainedEncoder(), "needs_transcript": needs_transcript}
    return tensors, fields | {"learnt": {"imported": _checksum(tensors)}}, note


def _read_adapter(path: Path, stage: Stage, *, download: bool) -> _Read:
    with heavy_imports():
        from lowres.models.adapter_reading import read_adapter
        from lowres.models.pretrained import silence_transformers

    silence_transformers()
    adapter = read_adapter(path, stage.model, download=download)
    specs = adapter.lora, adapter.encoder and adapter.encoder.lora
    learnt = {"imported": _checksum(adapter.tensors), "alphas": [spec and spec.alpha for spec in specs]}
    fields = {"model": adapter.model, "lora": adapter.lora, "encoder": adapter.encoder, "labels": adapter.labels}
    return adapter.tensors, fields | {"learnt": learnt}, adapter.note


def _checksum(tensors: dict[str, "Tensor"]) -> str:
    content = hashlib.sha256()
    for name in sorted(tensors):
        content.update(name.encode() + tensors[name].numpy().tobytes())
    return content.hexdigest()


def _write(run: RunFolder, stage: Stage, tensors: dict[str, "Tensor"], fields: dict[str, Any], note: str) -> None:
    from lowres.train.weights import write_final

    record = ModelRecord(dtype="fp32", quantization="none", prompt=None, max_tokens=stage.data.max_tokens, **fields)
    write_final(run, record, tensors, {_NOTE_FILE: note})
