"""Find the stage and profile settings in which runs differ."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lowres.config.settings import Settings
from lowres.config.stage import Source
from lowres.files.locations import shown
from lowres.report.history import History

# These change neither the weights nor their scores.
_LEFT_OUT = ("format_version", "output_dir", "save_steps", "save_minutes", "trackers")


def differing_settings(stages: Sequence[History]) -> dict[str, list[str]]:
    """Return each run's value, by dotted key. Data and models are compared by content where all the runs record it."""
    settings, found = [_settings_of(stage) for stage in stages], {}
    keys = dict.fromkeys(key for it in settings for key in it)
    for key in keys:
        values = [it.get(key) for it in settings]
        texts = list(map(_format, values))
        contents = [_content(stage, key) for stage in stages]
        if all(contents) and all(values):
            if len(set(contents)) == 1:
                continue
            if len(set(zip(texts, contents, strict=True))) > len(set(texts)):  # a file was replaced between runs
                versions = list(dict.fromkeys(contents))
                texts = [f"{text} (version {versions.index(it) + 1})" for text, it in zip(texts, contents, strict=True)]
        elif all(value == values[0] for value in values):
            continue
        found[key] = texts
    return found


def _content(stage: History, key: str) -> tuple[str, str | None] | None:
    contents = stage.plan.record.contents
    # The checksum of `init_from` is only in the plans of stages whose parent had been trained by then.
    return (contents[key], contents.get(f"{key}.config")) if key in contents and key != "init_from" else None


def _settings_of(stage: History) -> dict[str, Any]:
    """Return the settings as they took effect: with inherited adapters, and the planner's choices."""
    plan = stage.plan
    values = {key: value for key, value in plan.stage if key not in _LEFT_OUT}
    values |= {"init_from": stage.origin, "lora": plan.record.lora, "tuning": plan.record.learnt.get("tuning")}
    values["train"] = sorted(set(plan.stage.train))
    profile = {key: getattr(plan, key) for key in (*Settings.model_fields, "deepspeed") if key != "tuning"}
    return dict(_flattened(values, "")) | {"profile": plan.profile} | dict(_flattened(profile, "profile."))


def _flattened(section: BaseModel | dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield every key with its value. A dump would leave out some that are at their defaults."""
    for name, value in dict(section).items():
        if isinstance(value, BaseModel | dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _format(value: Any) -> str:
    if value is None:
        return "not set"
    if isinstance(value, Source):
        options = _flattened(value.model_dump(exclude={"path"}, exclude_defaults=True), "")
        return _format(value.path) + "".join(f" ({key} {_format(option)})" for key, option in options)
    if isinstance(value, list) and value:
        return ", ".join(map(_format, value))
    if isinstance(value, str) and value:
        return shown(Path(value)) if value.startswith("/") else value
    return json.dumps(value, ensure_ascii=False)
