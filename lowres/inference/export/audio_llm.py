"""Export an audio-LLM: a composed model, a merged native model, or a peft adapter."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from lowres.config.stage import LoraSpec
from lowres.errors import LowresError
from lowres.inference.export.stock_weights import (
    LORA_A,
    adapted_layers,
    copy_model_files,
    fully_trained_parts,
    merge_into,
    save_adapter,
)
from lowres.models.families.native import Native
from lowres.models.model_builder import ModelBuilder
from lowres.run.exports import EXPORT_FILE
from lowres.run.folder import FORMAT_VERSION, WEIGHTS_FILE, ModelRecord


def export_audio_llm(
    builder: ModelBuilder, record: ModelRecord, tensors: dict[str, Tensor], folder: Path, *, merge: bool
) -> None:
    if not isinstance(builder.family, Native):
        _export_composed(builder, record, tensors, folder, merge=merge)
    elif merge:
        _export_merged(builder.family, record, tensors, folder)
    else:
        _export_adapter(builder.family, record, tensors, folder)


def _export_composed(
    builder: ModelBuilder, record: ModelRecord, tensors: dict[str, Tensor], folder: Path, *, merge: bool
) -> None:
    if merge and record.quantization != "none":
        problem = f"it was trained with the LLM in {record.quantization}, so merging would give a different model"
        raise LowresError(problem, fix="leave out --merge")
    for key, name in builder.spec.sources.items():
        copy_model_files(name, folder / key, with_weights=not (merge and key == "llm"))
    if merge:
        llm = builder.llm.source.model(AutoModelForCausalLM, builder.llm.config, "auto")
        llm_tensors = {name: tensors.pop(name) for name in list(tensors) if name.startswith("llm.")}
        merge_into(llm, llm_tensors, record, lambda name: name.removeprefix("llm."))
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
    copy_model_files(family.source.name, folder, with_weights=False)
    model = family.source.model(family.stock_class(), family.config, "auto")
    merge_into(model, tensors, record, family.stock_name)
    model.save_pretrained(folder)


def _export_adapter(family: Native, record: ModelRecord, tensors: dict[str, Tensor], folder: Path) -> None:
    if fully_trained := sorted(fully_trained_parts(tensors) - {"projector"}):
        problem = f"an adapter cannot hold the fully trained {' and '.join(fully_trained)} of this run"
        raise LowresError(problem, fix="pass --merge")
    specs = adapted_layers(tensors, record, family.stock_name)
    stock = {family.stock_name(name): value for name, value in tensors.items()}
    if not specs:  # peft needs a layer to adapt, so one gets an adapter that adds nothing
        layer, config = "model.language_model.layers.0.mlp.up_proj", family.llm.config
        stock[layer + LORA_A] = torch.zeros(1, config.hidden_size)
        stock[f"{layer}.lora_B.weight"] = torch.zeros(config.intermediate_size, 1)
        specs[layer] = LoraSpec(rank=1)
    whole = [family.projector_path] if "projector" in fully_trained_parts(tensors) else None
    save_adapter(folder, family.source.name, stock, specs, whole)
