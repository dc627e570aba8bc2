"""Turn the settings that `lowres run` passes to a user's script into arguments for transformers' Trainer."""

import os
import warnings
from typing import Any

from lowres.config.settings import Settings
from lowres.errors import LowresError

SETTINGS_VARIABLE = "LOWRES_SETTINGS"


def trainer_keywords(batch_size: int | None, given: dict[str, Any]) -> dict[str, Any]:
    if not os.environ.get(SETTINGS_VARIABLE):
        fix = "start the script with `lowres run --profile P SCRIPT`"
        raise LowresError("`lowres.training_arguments` has no profile", fix=fix)
    settings = Settings.model_validate_json(os.environ[SETTINGS_VARIABLE])
    keywords: dict[str, Any] = {
        "use_cpu": settings.device == "cpu",
        "bf16": settings.dtype == "bf16",
        "fp16": settings.dtype == "fp16",
        "activation_checkpointing": settings.gradient_checkpointing > 0,
        "per_device_train_batch_size": settings.micro_batch_size,
    }
    if optimizer := settings.optimizer_spec.trainer_name:
        keywords["optim"] = optimizer
    for name, value in keywords.items():
        if given.get(name, value) != value:
            warnings.warn(f"the script's {name}={given[name]!r} is used, not the profile's {value!r}", stacklevel=3)
    if batch_size is not None:
        keywords |= _split_batch(batch_size, settings, given)
    defaults = {"per_device_eval_batch_size": settings.micro_batch_size}
    return defaults | keywords | given


def _split_batch(batch_size: int, settings: Settings, given: dict[str, Any]) -> dict[str, int]:
    for name in ("per_device_train_batch_size", "gradient_accumulation_steps"):
        if name in given:
            raise LowresError(f"`batch_size` decides `{name}`", fix="pass only one of them")
    per_rank, rest = divmod(batch_size, settings.world_size)
    if rest or per_rank < 1:
        problem = f"Trainer cannot share a `batch_size` of {batch_size} among {settings.world_size} processes"
        raise LowresError(problem, fix=f"use a multiple of {settings.world_size}")
    micro = next(size for size in range(settings.micro_batch_size, 0, -1) if per_rank % size == 0)
    return {"per_device_train_batch_size": micro, "gradient_accumulation_steps": per_rank // micro}
