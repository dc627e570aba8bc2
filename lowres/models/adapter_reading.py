"""Convert a peft adapter into the tensors and the LoRA settings of a run."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelSpec
from lowres.errors import LowresError, counted, first_few
from lowres.files.locations import shown
from lowres.models.adapter_files import (
    LORA_A,
    LORA_B,
    TOKEN_ROWS,
    AdapterConfig,
    cannot_hold,
    read_config,
    read_weights,
)
from lowres.models.builders import Builder, make_builder
from lowres.models.lora import by_stored_name, matching_layers, unwrapped
from lowres.models.model_builder import ModelBuilder
from lowres.models.pretrained import Pretrained
from lowres.models.quantizable import inner_linear_layers
from lowres.models.token_rows import ROWS
from lowres.models.whisper.builder import WhisperBuilder
from lowres.run.folder import LabelSummary, TrainedEncoder


class Adapter(NamedTuple):
    tensors: dict[str, Tensor]
    model: ModelSpec  # with the adapter's own new tokens
    lora: LoraSpec | None
    encoder: TrainedEncoder | None
    labels: LabelSummary | None
    note: str


def read_adapter(folder: Path, spec: ModelSpec, *, download: bool) -> Adapter:
    """Read an adapter of this model. Without `download`, none of the model's weights are downloaded."""
    config, found = read_config(folder), read_weights(folder)
    builder = make_builder(spec.changed(new_tokens=[]), None, TrainedEncoder())
    if isinstance(builder, ModelBuilder) and builder.llm.source.has_own_adapter:
        raise cannot_hold(folder, "the model has an adapter of its own, which peft would replace with this one")
    tensors: dict[str, Tensor] = {}
    stock_names: dict[str, str] = {}
    for name, value in found.items():
        # peft may save a whole layer beside its adapter.
        stored, layer = builder.stored_name(name.replace(".base_layer.", ".")), name.removesuffix(TOKEN_ROWS)
        own = {stored: value} if layer == name else _token_rows(stored, config.token_ids(layer), value, folder)
        tensors |= own
        stock_names |= dict.fromkeys(own, name)
    model, specs, notes = _meta_model(builder), {}, []
    if isinstance(builder, ModelBuilder) and any(it.startswith("projector.") and ".lora_" in it for it in tensors):
        _merge_lora(_pretrained_projector(builder, folder, download=download), tensors, stock_names, config)
        notes.append("its LoRA matrices for the projector are merged into the projector's weights")
    for part in ("encoder", "decoder" if isinstance(builder, WhisperBuilder) else "llm"):
        pairs = [name for name in tensors if name.startswith(f"{part}.") and name.endswith((LORA_A, LORA_B))]
        # An export has such a pair if it has no other, since peft needs one. Its gradients would be zero for ever.
        if pairs and not any(tensors[name].any() for name in pairs):
            tensors = {name: value for name, value in tensors.items() if name not in pairs}
            notes.append(f"its LoRA matrices for the {part} are all zero, and are left out")
        else:
            specs[part] = _lora(model.get_submodule(part), part, {it: stock_names[it] for it in pairs}, config, folder)
    encoder_lora = specs.pop("encoder", None)
    encoder = TrainedEncoder(lora=encoder_lora) if any(name.startswith("encoder.") for name in tensors) else None
    lora = next(iter(specs.values()), None)
    ids = list(dict.fromkeys(int(name.rpartition(".")[2]) for name in tensors if ROWS in name))
    builder = make_builder(spec.changed(new_tokens=_token_texts(ids, builder, folder)), lora, encoder)
    if list(builder.new_tokens.ids) != ids:
        raise cannot_hold(folder, "its tokenizer has new tokens that are not among its `trainable_token_indices`")
    _require_same_tensors(tensors, stock_names, builder, config, folder)
    parts = Counter(name.partition(".")[0] for name in tensors)
    taken = ", ".join(f"{count} of the {part}" for part, count in parts.items())
    notes += [f"it was trained on `{config.base_model_name_or_path}`"] * bool(config.base_model_name_or_path)
    note = "; ".join([f"the peft adapter in {shown(folder)} gave {counted(len(tensors), 'tensor')}: {taken}", *notes])
    return Adapter(tensors, builder.spec, lora, encoder, _labels(builder, folder), note)


def _meta_model(builder: Builder) -> nn.Module:
    return builder.build(Settings(device="cpu"), (), 0, torch.device("meta"))


def _lora(
    module: nn.Module, part: str, stock_names: dict[str, str], config: AdapterConfig, folder: Path
) -> LoraSpec | None:
    """Return the settings of one part, given the names of its LoRA matrices. Layers that it lacks are left out."""
    linear = set(map(unwrapped, inner_linear_layers(module)))
    layers = {name.removeprefix(f"{part}.").partition(".lora_")[0]: stock for name, stock in stock_names.items()}
    layers = {layer: stock.partition(".lora_")[0] for layer, stock in layers.items() if layer in linear}
    if not layers:
        return None
    (rank, alpha), *others = set(map(config.rank_and_alpha, layers.values()))
    if others:
        raise cannot_hold(folder, f"`rank_pattern` or `alpha_pattern` makes the layers of its {part} differ")
    kinds = {layer: layer.rpartition(".")[2] for layer in layers}
    whole_kinds = {kind for kind in set(kinds.values()) if matching_layers(kind, linear) <= layers.keys()}
    targets = sorted({kind if kind in whole_kinds else layer for layer, kind in kinds.items()})
    return LoraSpec(rank=rank, alpha=alpha, dropout=config.lora_dropout, targets=targets)


def _pretrained_projector(builder: ModelBuilder, folder: Path, *, download: bool) -> dict[str, Tensor]:
    if not (download or builder.llm.source.local_weight_files()):
        problem = f"the peft adapter in {shown(folder)} changes the projector, whose weights are not on this machine"
        raise LowresError(problem, key="init_from", fix="run `lowres fetch STAGE.yaml` before a dry run")
    projector = builder.family.projector(builder.llm.config.hidden_size, weights=True)
    return {f"projector.{name}": value.detach().float() for name, value in projector.named_parameters()}


def _merge_lora(
    weights: dict[str, Tensor], tensors: dict[str, Tensor], stock_names: dict[str, str], config: AdapterConfig
) -> None:
    """Replace each pair of LoRA matrices that fits one of the `weights` with the weight that it gives."""
    for name, weight in weights.items():
        a, b = (name.removesuffix(".weight") + end for end in (LORA_A, LORA_B))
        if a in tensors and b in tensors:
            rank, alpha = config.rank_and_alpha(stock_names[a].removesuffix(LORA_A))
            if (tensors[b].shape, tensors[a].shape) == ((len(weight), rank), (rank, weight.shape[-1])):
                tensors[name] = tensors.get(name, weight) + tensors.pop(b) @ tensors.pop(a) * (alpha / rank)


def _token_rows(stored: str, ids: list[int], rows: Tensor, folder: Path) -> dict[str, Tensor]:
    if not ids or rows.shape[:1] != (len(ids),):
        raise cannot_hold(folder, "its `trainable_token_indices` do not match its rows")
    return {stored.replace(TOKEN_ROWS, f"{ROWS}{number}"): row.clone() for number, row in zip(ids, rows, strict=True)}


def _token_texts(ids: list[int], builder: Builder, folder: Path) -> list[str]:
    """Name the tokens by the adapter's own tokenizer, or else by the model's."""
    if not ids:
        return []
    has_own = (folder / "tokenizer.json").exists()
    own = Pretrained(str(folder), "init_from")
    tokenizer = own.load(AutoTokenizer, "tokenizer") if has_own else builder.end_of_turn.tokenizer
    added = tokenizer.added_tokens_decoder
    if unnamed := [number for number in ids if number not in added]:
        raise cannot_hold(
            folder, f"`trainable_token_indices` has {unnamed[0]}, which is no added token of its tokenizer"
        )
    return [added[number].content for number in ids]


def _require_same_tensors(
    tensors: dict[str, Tensor], stock_names: dict[str, str], builder: Builder, config: AdapterConfig, folder: Path
) -> None:
    model = _meta_model(builder)
    ours = by_stored_name(model)
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    # peft gives a module that it saves whole a copy of its own, which undoes a tie.
    placed = {name for name in tensors if name in ours and (uses[ours[name]] == 1 or ROWS in name)}
    wrong = {
        name: f"{stock_names[name]} is {list(tensors[name].shape)}, and here it is {list(ours[name].shape)}"
        for name in sorted(placed)
        if tensors[name].shape != ours[name].shape
    }
    if not placed or any(".lora_" in name for name in wrong):
        lines = list(wrong.values()) or [f"{stock_names[name]} has no place here" for name in tensors]
        base = f", `{config.base_model_name_or_path}`" * bool(config.base_model_name_or_path)
        raise LowresError(
            f"the peft adapter in {shown(folder)} does not match this model:{first_few(lines)}",
            key="init_from",
            fix=f"under `model`, name the model that it was trained on{base}; or merge it first, and name the result",
        )
    unknown = [f"{ROWS}{number}" for number in builder.new_tokens.unknown]
    lines = [*wrong.values(), *(f"{stock_names[name]} has no place here" for name in tensors if name not in placed)]
    lines += [
        f"{name} is missing" for name in ours if name.endswith((LORA_A, LORA_B, *unknown)) and name not in tensors
    ]
    if lines:
        raise cannot_hold(folder, f"lowres adapts the linear layers inside an encoder or a decoder{first_few(lines)}")


def _labels(builder: Builder, folder: Path) -> LabelSummary | None:
    if not (isinstance(builder, WhisperBuilder) and (folder / "generation_config.json").exists()):
        return None
    try:
        return builder.files.labels_of(GenerationConfig.from_pretrained(folder))
    except (OSError, ValueError) as error:
        problem = f"cannot read {shown(folder / 'generation_config.json')}: {error}"
        raise LowresError(problem, key="init_from", fix="save it again, or remove it") from error
