"""Open a trained model for use, and read and write the settings that an export carries."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import JsonValue

from lowres.config.document import merged
from lowres.config.schema import Schema
from lowres.config.stage import DEFAULT_METRICS, WHISPER_KEYS, Stage
from lowres.errors import LowresError
from lowres.files.locations import absolute, shown
from lowres.run.base_models import located
from lowres.run.folder import PLAN_FILE, DamagedError, ModelRecord, read_stored
from lowres.run.moved import stored_stage
from lowres.run.saved_model import SavedModel, open_saved

SETTINGS_FILE = "lowres-settings.json"
# The stage's keys that an export carries. None names a file or lets code run, since an export may come from anyone.
_EXPORTED_KEYS = {
    "model": ("system_prompt", "new_tokens", *WHISPER_KEYS),
    "data": ("prompt", "max_seconds", "max_tokens", "columns", "empty_responses"),
    "eval": ("metrics", "normalizer"),
}
ExportFormat = Literal["transformers", "ctranslate2", "ggml", "gguf", "vllm"]


class ExportSettings(Schema):
    """How an exported model was asked and scored in training, so that `lowres eval` of the export does the same."""

    format_version: Literal[1] = 1
    model: dict[str, JsonValue]
    data: dict[str, JsonValue]
    eval: dict[str, JsonValue]

    @classmethod
    def of(cls, saved: SavedModel) -> "ExportSettings":
        record, stage = saved.record, stored_stage(saved.run)
        values = {
            "model": record.model.model_dump(),
            "data": {"prompt": record.prompt, "max_tokens": record.max_tokens},
        }
        values |= {"data": stage.data.model_dump(), "eval": scoring_keys(stage)} if stage else {}
        return cls(**_exported(merged(values, exported_settings(saved.path))))


def exported_settings(folder: Path) -> dict[str, Any]:
    """Return the stage keys that an export carries. An older one, or another tool's, has none."""
    path = folder / SETTINGS_FILE
    return _exported(read_stored(ExportSettings, path).model_dump() if path.exists() else {})


def _exported(values: dict[str, Any]) -> dict[str, Any]:
    return {
        section: {key: value for key, value in values.get(section, {}).items() if key in keys}
        for section, keys in _EXPORTED_KEYS.items()
    }


def scoring_keys(stage: Stage) -> dict[str, Any]:
    """Return the keys of `eval` for `lowres eval`. It adds the usual metrics, which a stage may leave out for speed."""
    if stage.model.codec:
        return {"samples": 0}
    metrics = list(dict.fromkeys([*DEFAULT_METRICS, *stage.eval.generation_metrics]))
    return {} if stage.task else {"metrics": metrics, "normalizer": stage.eval.normalizer}


def find_trained(path: Path, note: Callable[[str], None], *, trusted: bool) -> SavedModel:
    """Open a model's trained weights. Their record names the base models where these are now."""
    path = absolute(path)
    saved = open_saved(path, note)
    require_trust(saved.record, path, trusted=trusted)
    record = located(saved.record, stored_stage(saved.run), note)
    if seconds := exported_settings(path)["data"].get("max_seconds"):
        record = record.changed(learnt=record.learnt | {"data.max_seconds": seconds})
    return replace(saved, record=record)


def stage_of_task(saved: SavedModel) -> Stage:
    """Return the stage of a task's run, which says where the task's code is now, and what its arguments are."""
    if not (stage := stored_stage(saved.run, prefer_old=True)):
        raise DamagedError(saved.run.path / PLAN_FILE, "it is needed to find the stage's task")
    return stage


def require_trust(record: ModelRecord, path: Path, *, trusted: bool) -> None:
    """Refuse to run the code that a record names unless the user trusts it, since the folder may come from anyone."""
    if (record.model.trust_remote_code or record.task) and not trusted:
        raise LowresError(
            f"this run executes the task `{record.task}`" if record.task else "this model runs code that comes with it",
            where=shown(path),
            fix="if you trust that, pass --trust-remote-code, or `trust_remote_code=True` to `lowres.load`",
        )
