"""Compare a stage with the run in its output folder: by content where both records have it, and else by value."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from lowres.config.settings import Settings
from lowres.config.stage import WHISPER_KEYS, ModelSpec, Stage
from lowres.run.checkpoints import latest_state
from lowres.run.folder import ModelRecord, RunFolder
from lowres.run.lineage import ONLY_IF_SET, StageOutput, flattened
from lowres.run.moved import stored_stage

LENGTH_KEYS = frozenset({"epochs", "max_steps"})
_DEFAULTS_FOR_OLD_RECORDS = {"data.group_by_audio": False}
_LATER_MODEL_KEYS = ("new_tokens", "codec", "codebooks", *WHISPER_KEYS)
_MAY_BE_UNSET = (*ONLY_IF_SET, "data.augment", *(f"model.{key}" for key in _LATER_MODEL_KEYS))
_FINGERPRINTS = {"data.train": "the training data has changed", "init_from": "`init_from` holds other weights"}


def saved_record(run: RunFolder) -> ModelRecord | None:
    """Return the record of the run's final weights or of its newest checkpoint, if it has saved either."""
    if run.finished:
        return run.read_record()
    state = latest_state(run)
    return state.record if state else None


def changes_since(before: ModelRecord, now: ModelRecord, run: RunFolder) -> dict[str, str]:
    """Describe each key in which `now` differs from `before`, which was saved in `run`."""
    return _differences(before.learnt, now.learnt, before.contents, now.contents, _paths_now(run))


def changes_from_parent(
    stage: Stage, settings: Settings, contents: Mapping[str, str], parent: StageOutput
) -> Iterator[str]:
    """Yield notes on changes that keep the inherited tensors' shapes, but alter their meaning."""
    record, moved = parent.record, _paths_now(parent.saved.run) if parent.saved else {}
    before = flattened(record.model.model_dump(), "model.") | {"quantization": record.quantization}
    now = flattened(stage.model.model_dump(), "model.") | {"quantization": settings.quantization}
    for change in _differences(before, now, record.contents, contents, moved).values():
        yield f"unlike in `init_from`, {change}; the inherited tensors will have to adapt"


def _paths_now(run: RunFolder) -> dict[str, Any]:
    """Return the values that may hold paths, as they are if the run has moved with its files."""
    if not (stage := stored_stage(run)):
        return {}
    arguments = {f"task_args.{name}": json.dumps(value) for name, value in stage.task_args.items()}
    return arguments | {f"model.{key}": name for key, name in stage.model.sources.items()}


def _differences(
    before: dict[str, Any],
    now: dict[str, Any],
    old_contents: Mapping[str, str],
    contents: Mapping[str, str],
    moved: Mapping[str, Any],
) -> dict[str, str]:
    """Keys that only one side has are ignored, since a later release may add keys."""
    unset = {key: None for key in (*before, *now) if key.startswith(_MAY_BE_UNSET)}
    before, now, found = unset | _DEFAULTS_FOR_OLD_RECORDS | before, unset | now, {}
    for key, old in before.items():
        new = now.get(key, old)
        if key in old_contents and key in contents:
            same = old_contents[key] == contents[key]
        else:
            unread = (key, new) == ("data.train", None)
            given_a_revision = key in contents and str(new).startswith(f"{old}@")
            same = new in (old, moved.get(key, old)) or unread or given_a_revision
        if not same:
            replaced = (
                f"the {'files' if key.startswith('data.') else 'weights'} of `{key}` have been replaced, in {new}"
            )
            changed = f"`{key}` is {_as_shown(key, new)} (it was {_as_shown(key, old)})"
            found[key] = _FINGERPRINTS.get(key) or (replaced if new == old else changed)
    return found


def _as_shown(key: str, value: Any) -> Any:
    """Records leave out the later keys of `model` that are at their defaults."""
    name = key.removeprefix("model.")
    return ModelSpec.model_fields[name].default if value is None and name in _LATER_MODEL_KEYS else value
