"""What a stage inherits through `init_from`, and what tells it from any other stage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lowres.config.profile import Profile
from lowres.config.run_folder import ModelRecord, RunFolder, Shapes
from lowres.config.settings import Settings, Tuning
from lowres.config.stage import LoraSpec, Stage
from lowres.errors import LowresError

_BEFORE_THE_KEY_EXISTED = {"data.group_by_audio": False}


@dataclass(frozen=True)
class Outcome:
    """What a stage leaves behind, or will."""

    record: ModelRecord
    shapes: Shapes

    @classmethod
    def of(cls, run: RunFolder) -> "Outcome":
        return cls(run.read_record(), run.read_shapes())


def lora_in_use(stage: Stage, tuning: Tuning, parent: Outcome | None) -> LoraSpec | None:
    """Adapters stay in the model once trained. The `lora` section changes only the keys that it states."""
    inherited = parent.record.lora if parent else None
    if "llm" not in stage.train or tuning == "full":
        return inherited
    if inherited is None:
        return stage.lora
    lora = inherited.model_copy(update=stage.lora.model_dump(exclude_unset=True, exclude_none=True))
    for key in ("rank", "alpha"):
        if getattr(lora, key) != getattr(inherited, key):
            raise LowresError(
                f"`lora.{key}` is {getattr(lora, key):g}, which does not match the adapters of `init_from`",
                key=f"lora.{key}",
                fix=f"set it to {getattr(inherited, key):g}",
            )
    return lora


def without_quantization(profile: Profile, parent: Outcome | None) -> Profile:
    """If the parent tuned the LLM's own weights, they cannot be loaded into quantized layers."""
    if not parent or not any(name.startswith("llm.") and ".lora_" not in name for name in parent.shapes):
        return profile
    if "none" not in profile.quantization:
        raise LowresError(
            "`init_from` holds a fully tuned LLM, which cannot be loaded into quantized layers",
            key="init_from",
            fix="pass `--set profile.quantization=none`",
        )
    return profile.changed(quantization="none")


def changes_from_parent(stage: Stage, settings: Settings, parent: Outcome) -> Iterator[str]:
    """Notes on what changes the inherited tensors' meaning though not their shapes."""
    before = _flattened(parent.record.model.model_dump(), "model.") | {"quantization": parent.record.quantization}
    now = _flattened(stage.model.model_dump(), "model.") | {"quantization": settings.quantization}
    for change in differences(before, now):
        yield f"unlike in `init_from`, {change}; the carried tensors will have to adapt"


def what_is_learnt(
    stage: Stage, tuning: Tuning, lora: LoraSpec | None, data_fingerprint: str | None, parent: Outcome | None
) -> dict[str, Any]:
    """Paths give way to fingerprints, so that data and runs can be moved."""
    values = stage.model_dump(exclude={"format_version", "output_dir", "save_steps", "save_minutes"})
    values["data"] = {"train": data_fingerprint, **stage.data.model_dump(include={"max_seconds", "group_by_audio"})}
    values |= {
        "train": sorted(set(stage.train)),
        "tuning": tuning if "llm" in stage.train else None,
        "lora": lora.model_dump() if lora else None,
        "epochs": None if stage.max_steps else stage.epochs or 1,
        "init_from": parent.record.fingerprint if parent else None,
    }
    return _flattened(values, "")


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Keys that only one side has are passed over, since a later release may add some."""
    before = _BEFORE_THE_KEY_EXISTED | before
    fingerprints = {"data.train": "the training data has changed", "init_from": "`init_from` is another model"}
    return [
        fingerprints.get(key) or f"`{key}` is {now[key]} (it was {old})"
        for key, old in before.items()
        if now.get(key, old) != old and (key, now[key]) != ("data.train", None)  # None: the data was not read
    ]


def _flattened(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= _flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
