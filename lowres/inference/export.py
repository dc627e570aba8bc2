"""A finished run as a folder to give away."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from lowres.config.stage import LoraSpec
from lowres.errors import LowresError
from lowres.files.hub_cache import model_location
from lowres.inference.model_card import model_card
from lowres.models.families.native import Native
from lowres.models.model_builder import ModelBuilder
from lowres.models.pretrained import SMALL_FILES
from lowres.run.exports import EXPORT_FILE
from lowres.run.folder import FORMAT_VERSION, WEIGHTS_FILE, ModelRecord

_SMALL_FILES = (*SMALL_FILES, "*.py")
_WEIGHTS = ("model{}.safetensors", "pytorch_model{}.bin")
_ADAPTER_PREFIX = "base_model.model."
_DOWN = ".lora_A.weight"


def export(record: ModelRecord, weights: Path, folder: Path, *, merge: bool) -> None:
    builder, tensors = ModelBuilder.of(record), load_file(weights)
    if not isinstance(builder.family, Native):
        _composed(builder, record, tensors, folder, merge=merge)
    elif merge:
        _merged(builder.family, record, tensors, folder)
    else:
        _adapter(builder.family, record, tensors, folder)
    (folder / "README.md").write_text(model_card(record, merged=merge), encoding="utf-8")
    for path in folder.rglob("*.safetensors"):
        shutil.copymode(folder / "README.md", path)  # safetensors leaves them readable by the owner alone


def _composed(
    builder: ModelBuilder, record: ModelRecord, tensors: dict[str, Tensor], folder: Path, *, merge: bool
) -> None:
    if merge and record.quantization != "none":
        problem = f"it was trained beside an LLM in {record.quantization}, and merging would make another model of it"
        raise LowresError(problem, fix="leave out --merge")
    for key, name in record.model.sources.items():
        _copy(name, folder / key, with_weights=not (merge and key == "llm"))
    if merge:
        llm = builder.llm.source.model(AutoModelForCausalLM, builder.llm.config, "auto")
        own = {name: tensors.pop(name) for name in list(tensors) if name.startswith("llm.")}
        _merge(llm, own, record, lambda name: name.removeprefix("llm."))
        llm.save_pretrained(folder / "llm")
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format_version": str(FORMAT_VERSION)})
    # With no trace of this machine's folders.
    inside = record.model.changed(**{key: key for key in record.model.sources})
    exported = record.changed(
        model=inside, lora=None if merge else record.lora, learnt={"seed": record.learnt.get("seed", 0)}
    )
    (folder / EXPORT_FILE).write_text(exported.model_dump_json(indent=2) + "\n", encoding="utf-8")


def _merged(family: Native, record: ModelRecord, tensors: dict[str, Tensor], folder: Path) -> None:
    _copy(family.source.name, folder, with_weights=False)
    model = family.source.model(family.stock_class(), family.config, "auto")
    _merge(model, tensors, record, family.stock_name)
    model.save_pretrained(folder)


def _adapter(family: Native, record: ModelRecord, tensors: dict[str, Tensor], folder: Path) -> None:
    if whole := sorted({name.partition(".")[0] for name in tensors if ".lora_" not in name} - {"projector"}):
        raise LowresError(
            f"the {' and the '.join(whole)} of this run changed throughout, which no adapter holds", fix="pass --merge"
        )
    specs = {
        family.stock_name(name).removesuffix(_DOWN): _lora_of(name, record) for name in tensors if name.endswith(_DOWN)
    }
    stock = {family.stock_name(name): value for name, value in tensors.items()}
    if not specs:  # peft needs a layer to adapt, so one gets an adapter that adds nothing
        layer, config = "model.language_model.layers.0.mlp.up_proj", family.llm.config
        stock[layer + _DOWN] = torch.zeros(1, config.hidden_size)
        stock[f"{layer}.lora_B.weight"] = torch.zeros(config.intermediate_size, 1)
        specs[layer] = LoraSpec(rank=1)
    usual = list(specs.values())[-1]
    LoraConfig(
        base_model_name_or_path=family.source.name,
        target_modules="|".join(map(re.escape, specs)),
        r=usual.rank,
        lora_alpha=usual.alpha,  # type: ignore[arg-type]
        lora_dropout=usual.dropout,
        rank_pattern={name: spec.rank for name, spec in specs.items() if spec.rank != usual.rank},
        alpha_pattern={name: spec.alpha for name, spec in specs.items() if spec.alpha != usual.alpha},
        modules_to_save=[family.projector_path] if any(name.startswith("projector.") for name in tensors) else None,
        inference_mode=True,
    ).save_pretrained(str(folder))
    save_file(
        {_ADAPTER_PREFIX + name: value for name, value in stock.items()},
        folder / "adapter_model.safetensors",
        {"format": "pt"},
    )


@torch.no_grad()
def _merge(model: nn.Module, tensors: dict[str, Tensor], record: ModelRecord, renamed: Callable[[str], str]) -> None:
    for name, value in tensors.items():
        if ".lora_" not in name:
            model.get_parameter(renamed(name)).copy_(value)
    for name in (name for name in tensors if name.endswith(_DOWN)):
        layer: Any = model.get_submodule(renamed(name).removesuffix(_DOWN))
        spec = _lora_of(name, record)
        change = tensors[name.replace(".lora_A.", ".lora_B.")] @ tensors[name] * (spec.alpha / spec.rank)
        layer.weight.copy_(layer.weight.float() + (change.t() if isinstance(layer, Conv1D) else change))


def _lora_of(name: str, record: ModelRecord) -> LoraSpec:
    spec = record.encoder.lora if record.encoder and name.startswith("encoder.") else record.lora
    assert spec
    return spec


def _copy(name: str, folder: Path, *, with_weights: bool) -> None:
    """A model's own files, of a folder or from the Hub. Of two copies of its weights, the safetensors are taken."""

    def matching(patterns: tuple[str, ...]) -> list[Path]:
        source = Path(model_location(name))
        if not source.is_absolute():
            source = Path(snapshot_download(name, allow_patterns=list(patterns)))
        return [path for pattern in patterns for path in source.glob(pattern)]

    kinds = ((kind.format(""), kind.format("-*"), kind.format("") + ".index.json") for kind in _WEIGHTS)
    weights = next(filter(None, map(matching, kinds)), []) if with_weights else []
    if with_weights and not weights:
        raise LowresError(f"{name} holds no weights", fix="put them back, since an export holds a copy of them")
    folder.mkdir(exist_ok=True)
    for path in [*(path for path in matching(_SMALL_FILES) if not path.name.endswith(".index.json")), *weights]:
        shutil.copyfile(path, folder / path.name)
