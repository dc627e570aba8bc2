"""The files of a peft adapter. Only plain LoRA is accepted, since lowres can hold nothing else exactly."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.models.pretrained import read_tensors

CONFIG_FILE, TENSORS_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"
# The rows of `trainable_token_indices`. Despite the name, they replace the layer's own.
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# These keys change nothing once an adapter is trained, or show in its tensors. Any other must be unset.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode",
    "exclude_modules", "layers_pattern", "layers_to_transform", "fan_in_fan_out", "modules_to_save",
    "ensure_weight_tying", "megatron_core", "qalora_group_size", "eva_config", "runtime_config",
}  # fmt: skip
# The other ways to initialise an adapter, such as PiSSA, also change the base model's weights.
_ALLOWED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}


def cannot_hold(folder: Path, what: str) -> LowresError:
    return LowresError(
        f"the peft adapter in {shown(folder)} cannot be loaded exactly: {what}",
        key="init_from",
        fix="merge it first: save `peft.PeftModel.from_pretrained(BASE, ADAPTER).merge_and_unload()` with the "
        "tokenizer or processor, name that folder under `model` in place of BASE, and remove `init_from`",
    )


class AdapterConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    r: PositiveInt = 8
    lora_alpha: PositiveFloat = 8
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], PositiveFloat] | None = None
    use_rslora: bool = False
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    base_model_name_or_path: str | None = None
    target_modules: list[str] | str | None = None

    def rank_and_alpha(self, layer: str) -> tuple[int, float]:
        """Return a layer's rank, and the alpha with which plain LoRA scales its update as peft does."""
        rank = int(_by_pattern(self.rank_pattern or {}, layer, self.r))
        alpha = _by_pattern(self.alpha_pattern or {}, layer, self.lora_alpha)
        return rank, float(alpha * math.sqrt(rank) if self.use_rslora else alpha)

    def token_ids(self, layer: str) -> list[int]:
        """Return the tokens whose rows of this layer the adapter has."""
        given = self.trainable_token_indices or []
        return given if isinstance(given, list) else next((given[it] for it in given if layer.endswith(it)), [])


def _by_pattern(values: Mapping[re.Pattern[str], float], layer: str, default: float) -> float:
    return next((it for key, it in values.items() if re.match(rf"(.*\.)?({key.pattern})$", layer)), default)


def read_config(folder: Path) -> AdapterConfig:
    try:
        values = json.loads((folder / CONFIG_FILE).read_bytes())
        config = AdapterConfig.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise _damaged(folder / CONFIG_FILE, ": ".join(map(str, [*detail["loc"][:1], detail["msg"]]))) from error
    except (OSError, ValueError) as error:
        raise _damaged(folder / CONFIG_FILE, str(error)) from error
    others = [key for key in values if key not in (*_HARMLESS, *_ALLOWED, *AdapterConfig.model_fields) and values[key]]
    refused = [key for key, allowed in _ALLOWED.items() if values.get(key, allowed[0]) not in allowed] + others
    if refused:
        raise cannot_hold(folder, f"it has `{refused[0]}: {json.dumps(values[refused[0]])}`")
    return config


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Return the tensors in fp32, by their names in the adapted model."""
    path = folder / TENSORS_FILE
    if not path.exists() and path.with_suffix(".bin").exists():
        raise LowresError(
            f"{shown(path.with_suffix('.bin'))} is a pickle, which lowres does not open",
            key="init_from",
            fix="if you trust it, load it with peft and call `save_pretrained`, which writes safetensors",
        )
    try:
        found = read_tensors(path, lambda _: True)
    except (OSError, ValueError, SafetensorError) as error:
        raise _damaged(path, str(error)) from error
    if not found:
        raise _damaged(path, "it holds no tensors")
    return {name.removeprefix(PREFIX): value.to(torch.float32, copy=True) for name, value in found.items()}


def _damaged(path: Path, reason: str) -> LowresError:
    return LowresError(f"cannot read {shown(path)}: {reason}", key="init_from", fix="download or save it again")
