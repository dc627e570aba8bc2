"""Export an audio-LLM: a composed model, a merged native model, or a peft adapter."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from lowres.config.stage import LoraSpec
from lowres.errors import LowresError
from lowres.files.hub_cache import model_files
from lowres.inference.export.stock_weights import (
    adapted_layers,
    copy_model_files,
    fully_trained_parts,
    merge_into,
    save_adapter,
)
from lowres.models.adapters.files import LORA_A, LORA_B
from lowres.models.families.native import Native
from lowres.models.model_builder import ModelBuilder
from lowres.run.folder import FORMAT_VERSION, WEIGHTS_FILE, ModelRecord
from lowres.run.saved_model import EXPORT_FILE


def export_audio_llm(
    builder: ModelBuilder, record: ModelRecord, tensors: dict[str, Tensor], folder: Path, *, merge: bool
) -> None:
    if not isinstance(builder.family, Native):
        _export_composed(builder, record, tensors, folder, merge=merge)
    elif merge:
        _export_merged(builder, builder.family, record, tensors, folder)
    else:
        _export_adapter(builder, builder.family, record, tensors, folder)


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
        merge_into(llm, llm_tensors, record, lambda name: name.removeprefix("llm."), builder.new_tokens.ids)
        _save_tokenizer(builder, folder / "llm")
        llm.save_pretrained(folder / "llm")
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format_version": str(FORMAT_VERSION)})
    # Use relative paths, so that the export does not reveal this machine's folders.
    relative = record.model.changed(**{key: key for key in record.model.sources})
    learnt = {"seed": record.learnt.get("seed", 0)}
    exported = record.changed(model=relative, lora=None if merge else record.lora, learnt=learnt)
    # An export holds its own models, so of all that later versions of the record added, it needs only new tokens.
    text = exported.changed(format_version=4 if record.model.new_tokens else 1).model_dump_json(
        indent=2, exclude={"contents", "run_id", "stopped_by_patience"}
    )
    (folder / EXPORT_FILE).write_text(text + "\n", encoding="utf-8")


def _export_merged(
    builder: ModelBuilder, family: Native, record: ModelRecord, tensors: dict[str, Tensor], folder: Path
) -> None:
    copy_model_files(family.source.name, folder, with_weights=False)
    _save_tokenizer(builder, folder)
    model = family.source.model(family.stock_class(), family.config, "auto")
    merge_into(model, tensors, record, family.stock_name, builder.new_tokens.ids)
    model.save_pretrained(folder)


def _export_adapter(
    builder: ModelBuilder, family: Native, record: ModelRecord, tensors: dict[str, Tensor], folder: Path
) -> None:
    if fully_trained := sorted(fully_trained_parts(tensors) - {"projector"}):
        problem = f"an adapter cannot hold the fully trained {' and '.join(fully_trained)} of this run"
        raise LowresError(problem, fix="pass --merge")
    if builder.spec.new_tokens and builder.tokenizer.rows > builder.llm.rows:
        problem = "an adapter cannot hold the rows that `model.new_tokens` added to this model's embeddings"
        raise LowresError(problem, fix="pass --merge")
    _save_tokenizer(builder, folder)
    specs = adapted_layers(tensors, record, family.stock_name)
    stock = {family.stock_name(name): value for name, value in tensors.items()}
    if not specs:  # peft needs a layer to adapt, so one gets an adapter that adds nothing
        layer, config = "model.language_model.layers.0.mlp.up_proj", family.llm.config
        stock[layer + LORA_A] = torch.zeros(1, config.hidden_size)
        stock[layer + LORA_B] = torch.zeros(config.intermediate_size, 1)
        specs[layer] = LoraSpec(rank=1)
    whole = [family.projector_path] if "projector" in fully_trained_parts(tensors) else None
    save_adapter(folder, family.source.name, stock, specs, builder.new_tokens.ids, whole)


def _save_tokenizer(builder: ModelBuilder, folder: Path) -> None:
    """Save the tokenizer, if the run has new tokens."""
    if not builder.spec.new_tokens:
        return
    if builder.new_tokens.unknown and any(path.name == "tekken.json" for path in model_files(builder.llm.source.name)):
        problem = "this model's processor reads its tokens from tekken.json, which cannot hold `model.new_tokens`"
        raise LowresError(problem, fix="use the run itself, with `lowres generate` or `lowres.load`")
    # chat_template.jinja may be the processor's, so the tokenizer's template stays in its config.
    builder.tokenizer.stock.save_pretrained(folder, save_jinja_files=False)
