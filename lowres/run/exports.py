"""Open a trained model for use: from a run, a checkpoint, or an export in lowres's own format."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from lowres.errors import LowresError
from lowres.files.locations import absolute, shown
from lowres.run.base_models import located
from lowres.run.folder import WEIGHTS_FILE, ModelRecord, RunFolder, read_stored
from lowres.run.moved import stored_stage
from lowres.run.saved_model import SavedModel, open_saved

EXPORT_FILE = "lowres.json"
ExportFormat = Literal["transformers", "ctranslate2", "ggml"]


def find_trained(path: Path, note: Callable[[str], None], *, trusted: bool) -> SavedModel:
    """Open a built-in model's trained weights. Their record names the base models where these are now."""
    path = absolute(path)
    if (path / EXPORT_FILE).exists():
        record = read_stored(ModelRecord, path / EXPORT_FILE)
        record = record.changed(model=record.model.changed(**{key: str(path / key) for key in record.model.sources}))
        saved = SavedModel.of_files(path, RunFolder(path), record, [path / WEIGHTS_FILE])
    else:
        saved = open_saved(path, note)
    if saved.record.task:
        raise LowresError(
            f"this is a run of the task `{saved.record.task}`, and only audio-LLMs and Whisper answer or are exported",
            where=shown(path),
            fix=f"load {shown(saved.run.weights)} into the model that the task builds, as docs/tasks.md shows",
        )
    require_trust(saved.record, path, trusted=trusted)
    return replace(saved, record=located(saved.record, stored_stage(saved.run), note))


def require_trust(record: ModelRecord, path: Path, *, trusted: bool) -> None:
    """Refuse to run the code that a record names unless the user trusts it, since the folder may come from anyone."""
    if (record.model.trust_remote_code or record.task) and not trusted:
        raise LowresError(
            f"this run executes the task `{record.task}`" if record.task else "this model runs code that comes with it",
            where=shown(path),
            fix="if you trust that, pass --trust-remote-code, or `trust_remote_code=True` to `lowres.load`",
        )
