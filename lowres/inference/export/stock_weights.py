"""Put a run's tensors into the forms that transformers and peft load: merged weights, or an adapter."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from lowres.config.stage import LoraSpec
from lowres.errors import LowresError
from lowres.files.hub_cache import Location, model_location
from lowres.models.adapter_files import LORA_A, LORA_B, PREFIX, TENSORS_FILE, TOKEN_ROWS
from lowres.models.pretrained import SMALL_FILES
from lowres.models.token_rows import ROWS
from lowres.run.folder import ModelRecord

_SMALL_FILES = (*SMALL_FILES, "*.py")
_WEIGHTS = ("model{}.safetensors", "pytorch_model{}.bin")


def fully_trained_parts(tensors: Mapping[str, Tensor]) -> set[str]:
    return {name.partition(".")[0] for name in tensors if _is_whole(name)}


def _is_whole(name: str) -> bool:
    return ".lora_" not in name and ROWS not in name


def _token_rows(tensors: Mapping[str, Tensor], ids: Sequence[int]) -> dict[str, Tensor]:
    """Stack the rows of the new tokens, for each layer that has them."""
    layers = dict.fromkeys(name.partition(ROWS)[0] for name in tensors if ROWS in name)
    return {layer: torch.stack([tensors[f"{layer}{ROWS}{number}"] for number in ids]) for layer in layers}


def adapted_layers(
    tensors: Mapping[str, Tensor], record: ModelRecord, renamed: Callable[[str], str]
) -> dict[str, LoraSpec]:
    """Return the LoRA settings of each adapted layer, by its name in the stock model."""
    return {renamed(name).removesuffix(LORA_A): _lora_of(name, record) for name in tensors if name.endswith(LORA_A)}


def save_adapter(
    folder: Path,
    base: str,
    tensors: Mapping[str, Tensor],
    specs: Mapping[str, LoraSpec],
    token_ids: Sequence[int],
    whole: list[str] | None = None,
) -> None:
    """Save a peft adapter. `tensors` have the stock model's names, and `whole` lists its fully trained modules."""
    default, rows = list(specs.values())[-1], _token_rows(tensors, token_ids)
    base_model, revision = Location.parse(base)
    LoraConfig(
        base_model_name_or_path=base_model,
        revision=revision,
        target_modules="|".join(map(re.escape, specs)),
        r=default.rank,
        lora_alpha=default.alpha,  # type: ignore[arg-type]
        lora_dropout=default.dropout,
        rank_pattern={name: spec.rank for name, spec in specs.items() if spec.rank != default.rank},
        alpha_pattern={name: spec.alpha for name, spec in specs.items() if spec.alpha != default.alpha},
        modules_to_save=whole,
        trainable_token_indices={layer: list(token_ids) for layer in rows} or None,
        inference_mode=True,
    ).save_pretrained(str(folder))
    prefixed = {PREFIX + name: value for name, value in tensors.items() if ROWS not in name}
    prefixed |= {PREFIX + layer + TOKEN_ROWS: value for layer, value in rows.items()}
    save_file(prefixed, folder / TENSORS_FILE, {"format": "pt"})


@torch.no_grad()
def merge_into(
    model: Any, tensors: dict[str, Tensor], record: ModelRecord, renamed: Callable[[str], str], token_ids: Sequence[int]
) -> None:
    """Merge the trained tensors into a `model` that has embeddings, and add the rows of its new tokens."""
    merge_weights(model, tensors, record, renamed)
    if max(token_ids, default=0) >= (before := len(model.get_input_embeddings().weight)):
        model.resize_token_embeddings(max(token_ids) + 1, mean_resizing=False)
        if (bias := model.get_output_embeddings().bias) is not None:
            bias[before:] = 0
    for name, rows in _token_rows(tensors, token_ids).items():
        weight = model.get_submodule(renamed(name)).weight
        weight[list(token_ids)] = rows.to(weight.dtype)


@torch.no_grad()
def merge_weights(model: Any, tensors: dict[str, Tensor], record: ModelRecord, renamed: Callable[[str], str]) -> None:
    """Copy the trained tensors into `model`, and add each LoRA update to its layer's weight."""
    for name, value in tensors.items():
        if _is_whole(name):
            model.get_parameter(renamed(name)).copy_(value)
    for name in (name for name in tensors if name.endswith(LORA_A)):
        layer: Any = model.get_submodule(renamed(name).removesuffix(LORA_A))
        spec = _lora_of(name, record)
        change = tensors[name.replace(LORA_A, LORA_B)] @ tensors[name] * (spec.alpha / spec.rank)
        layer.weight.copy_(layer.weight.float() + (change.t() if isinstance(layer, Conv1D) else change))


def in_rotary_pairs(weight: Tensor, head_width: int) -> Tensor:
    """Interleave the two halves of each head's rows, for a rotary embedding that turns neighbouring channels."""
    return weight.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)


def _lora_of(name: str, record: ModelRecord) -> LoraSpec:
    spec = record.encoder.lora if record.encoder and name.startswith("encoder.") else record.lora
    assert spec
    return spec


def copy_model_files(name: str, folder: Path, *, with_weights: bool) -> None:
    """Copy a model's files from its folder or the Hub. If its weights exist in two formats, take the safetensors."""

    def matching(patterns: tuple[str, ...]) -> list[Path]:
        location = model_location(name)
        if not (source := Path(location.path)).is_absolute():
            source = Path(snapshot_download(location.path, revision=location.revision, allow_patterns=list(patterns)))
        return [path for pattern in patterns for path in source.glob(pattern)]

    kinds = ((kind.format(""), kind.format("-*"), kind.format("") + ".index.json") for kind in _WEIGHTS)
    weights = next(filter(None, map(matching, kinds)), []) if with_weights else []
    if with_weights and not weights:
        raise LowresError(f"{name} holds no weights", fix="put them back, since an export holds a copy of them")
    folder.mkdir(exist_ok=True)
    for path in [*(path for path in matching(_SMALL_FILES) if not path.name.endswith(".index.json")), *weights]:
        shutil.copyfile(path, folder / path.name)
