"""Export an audio-LLM: a composed model, a merged native model, a peft adapter, or the files for a server."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowres.config.stage import LoraSpec
from lowres.errors import ExitCode, LowresError
from lowres.files.hub_cache import model_files
from lowres.inference.export.model_card import GGUF_MMPROJ, GGUF_MODEL, composed_card, native_card
from lowres.inference.export.native_servers import NATIVE_SERVING
from lowres.inference.export.own_format import save_for_lowres
from lowres.inference.export.served_parts import ServedParts
from lowres.inference.export.stock_weights import (
    adapted_layers,
    copy_model_files,
    fully_trained_parts,
    merge_into,
    save_adapter,
)
from lowres.inference.export.ultravox import write_ultravox
from lowres.models.adapter_files import LORA_A, LORA_B
from lowres.models.families.composed import Composed
from lowres.models.families.native import Native
from lowres.models.model_builder import ModelBuilder
from lowres.models.pretrained import source_of
from lowres.models.servers import SERVERS
from lowres.run.exports import ExportFormat
from lowres.run.folder import ModelRecord


def export_audio_llm(
    kind: ExportFormat,
    builder: ModelBuilder,
    record: ModelRecord,
    tensors: dict[str, Tensor],
    folder: Path,
    merge: bool,
) -> str:
    """Write the model's files, and return its model card."""
    if not isinstance(family := builder.family, Native):
        if kind in SERVERS:
            _export_served(kind, builder, record, tensors, folder)
        else:
            _export_composed(builder, record, tensors, folder, merge=merge)
        return composed_card(record, kind)
    serving = NATIVE_SERVING[family.config.model_type]
    if kind == "gguf":
        fix = "export it with --merge, and give that to llama.cpp's convert_hf_to_gguf.py, as its README.md shows"
        if serving.why_not_converted:
            fix = f"use --format vllm; llama.cpp's own converter {serving.why_not_converted}"
        raise LowresError("--format gguf is only for a composed model, and this is a native one", fix=fix)
    if merge or kind == "vllm":
        save = (kind == "vllm" and serving.save_for_vllm) or serving.save
        save(_merged(builder, family, record, tensors, folder), folder)
    else:
        _export_adapter(builder, family, record, tensors, folder)
    return native_card(record, kind, serving, merged=merge or kind == "vllm")


def _export_served(
    kind: ExportFormat, builder: ModelBuilder, record: ModelRecord, tensors: dict[str, Tensor], folder: Path
) -> None:
    if not isinstance(builder.family, Composed):
        raise LowresError(f"{SERVERS[kind]} has no `{builder.spec.architecture}` model", fix="leave out --format")
    if error := builder.family.why_not_served(kind):
        raise LowresError(f"no export as {kind}: {error.problem}", fix=f"{error.fix}, and train again")
    if kind == "vllm":
        write_ultravox(folder, builder, ServedParts.of(builder, record, tensors, "auto"))
        return
    if not find_spec("gguf"):
        fix = "install it with `pip install gguf`, which is the extra `gguf` of lowres"
        raise LowresError("--format gguf needs that library", fix=fix, exit_code=ExitCode.WRONG_MACHINE)
    from lowres.inference.export.gguf_files import write_mmproj, write_model

    parts = ServedParts.of(builder, record, tensors, torch.float16)
    write_model(folder / GGUF_MODEL, parts.llm, builder.chat, builder.tokenizer.stock.bos_token_id)
    write_mmproj(folder / GGUF_MMPROJ, parts, builder.family.stack, source_of(builder.spec, "encoder").declared_dtype())


def _export_composed(
    builder: ModelBuilder, record: ModelRecord, tensors: dict[str, Tensor], folder: Path, *, merge: bool
) -> None:
    if merge and record.quantization != "none" and not builder.llm.source.nf4:
        problem = f"it was trained with the LLM in {record.quantization}, so merging would give a different model"
        raise LowresError(problem, fix="leave out --merge")
    for key, name in builder.spec.sources.items():
        copy_model_files(name, folder / key, with_weights=not (merge and key == "llm"))
    if merge:
        llm = builder.llm.load_whole("auto")
        llm_tensors = {name: tensors.pop(name) for name in list(tensors) if name.startswith("llm.")}
        merge_into(llm, llm_tensors, record, lambda name: name.removeprefix("llm."), builder.new_tokens.ids)
        _save_tokenizer(builder, folder / "llm")
        llm.generation_config.eos_token_id = builder.chat.stop_ids
        llm.save_pretrained(folder / "llm", save_original_format=not builder.llm.is_renamed)
    # Stored NF4 is merged dequantized, and quantizing the sum would give a different model.
    exported = record.changed(lora=None, quantization="none") if merge else record
    # An export holds its own models, so of all that later versions of the record added, it needs only these.
    version = (
        5 if record.needs_transcript or builder.chat.spec.has_generation_prompt else 4 if record.model.new_tokens else 1
    )
    save_for_lowres(exported.changed(format_version=version), tensors, folder)


def _merged(
    builder: ModelBuilder, family: Native, record: ModelRecord, tensors: dict[str, Tensor], folder: Path
) -> Any:
    """Put the processor's files in `folder`, and return the stock model with the run's tensors."""
    copy_model_files(family.source.name, folder, with_weights=False)
    _save_tokenizer(builder, folder)
    model = family.load_stock()
    merge_into(model, tensors, record, family.stock_name, builder.new_tokens.ids)
    family.finish_merge(model, folder)
    model.generation_config.eos_token_id = builder.chat.stop_ids
    return model


def _export_adapter(
    builder: ModelBuilder, family: Native, record: ModelRecord, tensors: dict[str, Tensor], folder: Path
) -> None:
    _save_tokenizer(builder, folder)  # first, since --merge is no fix for its refusal
    if reason := family.why_no_adapter:
        raise LowresError(f"peft could not load an adapter of {family.source.name}: {reason}", fix="pass --merge")
    if fully_trained := sorted(fully_trained_parts(tensors) - {"projector"}):
        problem = f"an adapter cannot hold the fully trained {' and '.join(fully_trained)} of this run"
        raise LowresError(problem, fix="pass --merge")
    if builder.spec.new_tokens and builder.tokenizer.rows > builder.llm.rows:
        problem = "an adapter cannot hold the rows that `model.new_tokens` added to this model's embeddings"
        raise LowresError(problem, fix="pass --merge")
    if "projector" in fully_trained_parts(tensors) and family.source.nf4:
        in_nf4 = family.source.stored_tensors(lambda name: ".quant_state." in name)
        if any(family.stored_name(name).startswith("projector.") for name in in_nf4):
            problem = f"an adapter cannot replace the projector, which {family.source.name} holds in NF4"
            raise LowresError(problem, fix="pass --merge")
    specs = adapted_layers(tensors, record, family.stock_name)
    stock = {family.stock_name(name): value for name, value in tensors.items()}
    if not specs:  # peft needs a layer to adapt, so one gets an adapter that adds nothing
        with torch.device("meta"):
            outputs, inputs = family.llm.meta_model(torch.float32).model.layers[0].mlp.up_proj.weight.shape
        layer = "model.language_model.layers.0.mlp.up_proj"
        stock[layer + LORA_A], stock[layer + LORA_B] = torch.zeros(1, inputs), torch.zeros(outputs, 1)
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
