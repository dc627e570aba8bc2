"""Export a trained model as a folder to share: a composed model, a merged native model, or a peft adapter."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from lowres.config.stage import LoraSpec
from lowres.errors import LowresError
from lowres.files.hub_cache import Location, model_location
from lowres.inference.model_card import model_card
from lowres.models.families.native import Native
from lowres.models.model_builder import ModelBuilder
from lowres.models.pretrained import SMALL_FILES
from lowres.run.exports import EXPORT_FILE
from lowres.run.folder import FORMAT_VERSION, WEIGHTS_FILE, ModelRecord
from lowres.run.saved_model import SavedModel
from lowres.train.weights import tensors_of

_SMALL_FILES = (*SMALL_FILES, "*.py")
_WEIGHTS = ("model{}.safetensors", "pytorch_model{}.bin")
_ADAPTER_PREFIX = "base_model.model."
_LORA_A = ".lora_A.weight"


def export(saved: SavedModel, folder: Path, *, merge: bool) -> None:
    record = saved.record
    builder, tensors = ModelBuilder.of(record), tensors_of(saved)
    if not isinstance(builder.family, Native):
        _export_composed(builder, record, tensors, folder, merge=merge)
    elif merge:
        _export_merged(builder.family, record, tensors, folder)
    else:
        _export_adapter(builder.family, record, tensors, folder)
    (folder / "README.md").write_text(model_card(record, merged=merge), encoding="utf-8")
    for path in folder.rglob("*.safetensors"):
        shutil.copymode(folder / "README.md", path)  # safetensors leaves them readable by the owner alone


def _export_composed(
    builder: ModelBuilder, record: ModelRecord, tensors: dict[str, Tensor], folder: Path, *, merge: bool
) -> None:
    if merge and record.quantization != "none":
        problem = f"it was trained with the LLM in {record.quantization}, so merging would give a different model"
        raise LowresError(problem, fix="leave out --merge")
    for key, name in builder.spec.sources.items():
        _copy_model_files(name, folder / key, with_weights=not (merge and key == "llm"))
    if merge:
        llm = builder.llm.source.model(AutoModelForCausalLM, builder.llm.config, "auto")
        llm_tensors = {name: tensors.pop(name) for name in list(tensors) if name.startswith("llm.")}
        _merge(llm, llm_tensors, record, lambda name: name.removeprefix("llm."))
        llm.save_pretrained(folder / "llm")
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format_version": str(FORMAT_VERSION)})
    # Use relative paths, so that the export does not reveal this machine's folders.
    relative = record.model.changed(**{key: key for key in record.model.sources})
    learnt = {"seed": record.learnt.get("seed", 0)}
    exported = record.changed(model=relative, lora=None if merge else record.lora, learnt=learnt)
    # An export holds its own models, so it needs nothing that later versions of the record added.
    text = exported.changed(format_version=1).model_dump_json(
        indent=2, exclude={"contents", "run_id", "stopped_by_patience"}
    )
    (folder / EXPORT_FILE).write_text(text + "\n", encoding="utf-8")


def _export_merged(family: Native, record: ModelRecord, tensors: dict[str, Tensor], folder: Path) -> None:
    _copy_model_files(family.source.name, folder, with_weights=False)
    model = family.source.model(family.stock_class(), family.config, "auto")
    _merge(model, tensors, record, family.stock_name)
    model.save_pretrained(folder)


def _export_adapter(family: Native, record: ModelRecord, tensors: dict[str, Tensor], folder: Path) -> None:
    if fully_trained := sorted({name.partition(".")[0] for name in tensors if ".lora_" not in name} - {"projector"}):
        problem = f"an adapter cannot hold the fully trained {' and '.join(fully_trained)} of this run"
        raise LowresError(problem, fix="pass --merge")
    specs = {
        family.stock_name(name).removesuffix(_LORA_A): _lora_of(name, record)
        for name in tensors
        if name.endswith(_LORA_A)
    }
    stock = {family.stock_name(name): value for name, value in tensors.items()}
    if not specs:  # peft needs a layer to adapt, so one gets an adapter that adds nothing
        layer, config = "model.language_model.layers.0.mlp.up_proj", family.llm.config
        stock[layer + _LORA_A] = torch.zeros(1, config.hidden_size)
        stock[f"{layer}.lora_B.weight"] = torch.zeros(config.intermediate_size, 1)
        specs[layer] = LoraSpec(rank=1)
    default = list(specs.values())[-1]
    base_model, revision = Location.parse(family.source.name)
    LoraConfig(
        base_model_name_or_path=base_model,
        revision=revision,
        target_modules="|".join(map(re.escape, specs)),
        r=default.rank,
        lora_alpha=default.alpha,  # type: ignore[arg-type]
        lora_dropout=default.dropout,
        rank_pattern={name: spec.rank for name, spec in specs.items() if spec.rank != default.rank},
        alpha_pattern={name: spec.alpha for name, spec in specs.items() if spec.alpha != default.alpha},
        modules_to_save=[family.projector_path] if any(name.startswith("projector.") for name in tensors) else None,
        inference_mode=True,
    ).save_pretrained(str(folder))
    prefixed = {_ADAPTER_PREFIX + name: value for name, value in stock.items()}
    save_file(prefixed, folder / "adapter_model.safetensors", {"format": "pt"})


@torch.no_grad()
def _merge(model: nn.Module, tensors: dict[str, Tensor], record: ModelRecord, renamed: Callable[[str], str]) -> None:
    """Copy the trained tensors into `model`, and add each LoRA update to its layer's weight."""
    for name, value in tensors.items():
        if ".lora_" not in name:
            model.get_parameter(renamed(name)).copy_(value)
    for name in (name for name in tensors if name.endswith(_LORA_A)):
        layer: Any = model.get_submodule(renamed(name).removesuffix(_LORA_A))
        spec = _lora_of(name, record)
        change = tensors[name.replace(".lora_A.", ".lora_B.")] @ tensors[name] * (spec.alpha / spec.rank)
        layer.weight.copy_(layer.weight.float() + (change.t() if isinstance(layer, Conv1D) else change))


def _lora_of(name: str, record: ModelRecord) -> LoraSpec:
    spec = record.encoder.lora if record.encoder and name.startswith("encoder.") else record.lora
    assert spec
    return spec


def _copy_model_files(name: str, folder: Path, *, with_weights: bool) -> None:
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
