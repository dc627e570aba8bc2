"""Find a trained model's record and weights, in a run folder or in an export in lowres's own format."""

from pathlib import Path

from lowres.errors import LowresError
from lowres.files.locations import absolute, shown
from lowres.run.folder import RECORD_FILE, WEIGHTS_FILE, ModelRecord, RunFolder, read_stored

EXPORT_FILE = "lowres.json"


def find_trained(path: Path, *, trusted: bool) -> tuple[ModelRecord, Path]:
    path = absolute(path)
    if not (path / EXPORT_FILE).exists():
        final = RunFolder.of_finished(path).require_finished().final
        record, weights = read_stored(ModelRecord, final / RECORD_FILE), final / WEIGHTS_FILE
    else:
        record, weights = read_stored(ModelRecord, path / EXPORT_FILE), path / WEIGHTS_FILE
        inside = {key: str(path / key) for key in record.model.sources}
        record = record.changed(model=record.model.changed(**inside))
    if record.task:
        raise LowresError(
            f"this is a run of the task `{record.task}`, and only audio-LLMs answer prompts or are exported",
            where=shown(path),
            fix=f"load {shown(weights)} into the model that the task builds, as docs/tasks.md shows",
        )
    require_trust(record, path, trusted=trusted)
    return record, weights


def require_trust(record: ModelRecord, path: Path, *, trusted: bool) -> None:
    """Refuse to run the code that a record names unless the user trusts it, since the folder may come from anyone."""
    if (record.model.trust_remote_code or record.task) and not trusted:
        raise LowresError(
            f"this run executes the task `{record.task}`" if record.task else "this model runs code that comes with it",
            where=shown(path),
            fix="if you trust that, pass --trust-remote-code, or `trust_remote_code=True` to `lowres.load`",
        )
