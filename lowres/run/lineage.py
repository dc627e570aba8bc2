"""What a stage inherits through `init_from`, and the record that shows whether a stage has changed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lowres.config.settings import Settings, Tuning
from lowres.config.stage import LoraSpec, Stage
from lowres.config.task_names import TaskName
from lowres.errors import LowresError, counted, first_few
from lowres.run.folder import ModelRecord, Shapes, TrainedEncoder
from lowres.run.saved_model import SavedModel

# These are only recorded when they are set, so that a stage without them keeps its fingerprint.
ONLY_IF_SET = (
    "model.architecture", "model.pretrained", "model.trust_remote_code", "encoder_lora", "learning_rates", "task",
)  # fmt: skip


@dataclass(frozen=True)
class StageOutput:
    """The record and tensor shapes that a stage has saved, or will save when it finishes."""

    record: ModelRecord
    shapes: Shapes
    saved: SavedModel | None = None  # None until the stage has been trained

    @classmethod
    def of(cls, saved: SavedModel) -> "StageOutput":
        return cls(saved.record, saved.shapes, saved)


def lora_in_use(stage: Stage, tuning: Tuning, parent: StageOutput | None) -> LoraSpec | None:
    """Return the LLM's or the decoder's LoRA settings. Inherited adapters stay, and `lora` overrides what it sets."""
    inherited = parent.record.lora if parent else None
    return _merge_lora(inherited, stage.lora, "lora") if stage.trains_decoder and tuning == "lora" else inherited


def encoder_in_use(stage: Stage, parent: StageOutput | None) -> TrainedEncoder | None:
    inherited = parent.record.encoder if parent else None
    if "encoder" not in stage.train:
        return inherited
    lora = inherited.lora if inherited else None
    return TrainedEncoder(lora=_merge_lora(lora, stage.encoder_lora, "encoder_lora") if stage.encoder_lora else lora)


def with_inherited_tokens(stage: Stage, parent: ModelRecord | None) -> Stage:
    """Put the new tokens of `init_from` before the stage's own, so that each keeps its id and its rows."""
    tokens = list(dict.fromkeys([*(parent.model.new_tokens if parent else ()), *stage.model.new_tokens]))
    return stage if tokens == stage.model.new_tokens else stage.changed(model=stage.model.changed(new_tokens=tokens))


def _merge_lora(inherited: LoraSpec | None, stated: LoraSpec, section: str) -> LoraSpec:
    """Override inherited LoRA settings with the keys that the stage sets. The rank and alpha may not change."""
    if inherited is None:
        return stated
    lora = inherited.changed(**stated.model_dump(exclude_unset=True, exclude_none=True))
    for key in ("rank", "alpha"):
        if getattr(lora, key) != getattr(inherited, key):
            raise LowresError(
                f"`{section}.{key}` is {getattr(lora, key):g}, which does not match the adapters of `init_from`",
                key=f"{section}.{key}",
                fix=f"set it to {str(getattr(inherited, key)).removesuffix('.0')}, or leave it out",
            )
    return lora


def make_record(
    stage: Stage, settings: Settings, data_fingerprint: str | None, parent: StageOutput | None, extra: Mapping[str, Any]
) -> ModelRecord:
    """Make a run's record. `extra` has the fields that the task adds."""
    return ModelRecord(
        model=stage.model,
        dtype=settings.dtype,
        quantization=settings.quantization,
        prompt=stage.data.prompt,
        max_tokens=stage.data.max_tokens,
        learnt=_training_config(stage, settings.tuning, extra.get("lora"), data_fingerprint, parent),
        **extra,
    )


def _training_config(
    stage: Stage, tuning: Tuning, lora: LoraSpec | None, data_fingerprint: str | None, parent: StageOutput | None
) -> dict[str, Any]:
    """Collect all that affects the result. Fingerprints replace paths, so that data and runs can be moved."""
    ignored = {"format_version", "output_dir", "save_steps", "save_minutes", "eval", "trackers"}
    values = stage.model_dump(exclude=ignored)
    data = stage.data.model_dump(include={"max_seconds", "group_by_audio", "augment"})
    values["data"] = {"train": data_fingerprint, **data}
    values |= {
        "task": stage.task and TaskName.parse(stage.task).short,
        "task_args": {name: json.dumps(value) for name, value in stage.task_args.items()},  # so that 0 counts as set
        "train": sorted(set(stage.train)),
        "tuning": tuning if stage.trains_decoder else None,
        "lora": lora.model_dump() if lora else None,
        "epochs": None if stage.max_steps else stage.epochs or 1,
        "init_from": parent.record.fingerprint if parent else None,
    }
    if "encoder" not in stage.train:
        values["encoder_lora"] = None
    return {key: value for key, value in flattened(values, "").items() if value or not key.startswith(ONLY_IF_SET)}


def flattened(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def require_match(stored: Shapes, tensors: Mapping[str, Any], source: str) -> None:
    """Check that the model has every stored tensor, with the same shape."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    mismatches = [
        f"{name}: stored as {shape}, " + (f"but here {shapes[name]}" if name in shapes else "but not in this model")
        for name, shape in sorted(stored.items())
        if shapes.get(name) != shape
    ]
    if mismatches:
        raise LowresError(
            f"this model does not match {counted(len(mismatches), 'tensor')} of {source}:{first_few(mismatches)}",
            key="init_from",
            fix="give this stage the `model` and `lora`, or the `task`, that the earlier one was trained with",
        )
