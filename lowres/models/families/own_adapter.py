"""The LoRA adapter that some released models keep beside their weights, as Granite Speech 3 does.

It is part of the pretrained model, so it stays frozen, and a stage's own adapters are added to it.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from lowres.errors import LowresError, first_few
from lowres.models.adapter_files import CONFIG_FILE, LORA_A, LORA_B, TENSORS_FILE, read_config, read_weights
from lowres.models.families.stock_parts import renamed
from lowres.models.llm import INNER_LLM_RENAMES
from lowres.models.lora import matching_layers
from lowres.models.pretrained import Pretrained


def add_own_adapter(llm: Any, source: Pretrained, *, weights: bool) -> None:
    """Add the adapter in `source` to the LLM's layers, which may be quantized, and may have adapters already."""
    for layer, adapter, scale in _adapters(llm.base_model, source, weights=weights):
        layer.own_adapter = adapter.to(llm.get_input_embeddings().weight.dtype)
        layer.register_forward_hook(partial(_add_update, scale))


def merge_own_adapter(decoder: nn.Module, source: Pretrained) -> None:
    for layer, (down, up), scale in _adapters(decoder, source, weights=True):
        layer.weight.data = (layer.weight + up.weight @ down.weight * scale).to(layer.weight.dtype).detach()


def _adapters(decoder: nn.Module, source: Pretrained, *, weights: bool) -> list[tuple[Any, Any, float]]:
    """Return each adapted layer of an LLM without its head, with the layer's two matrices and their scale."""
    config, layers = read_config(source.file(CONFIG_FILE).parent), dict(decoder.named_modules(prefix="model"))
    targets = config.target_modules if isinstance(config.target_modules, list) else []
    adapters = []
    matrices: dict[str, Tensor] = {}
    for name in sorted({name for target in targets for name in matching_layers(target, layers)}):
        layer, (rank, alpha) = layers[name], config.rank_and_alpha(name)
        down, up = nn.Linear(layer.in_features, rank, False), nn.Linear(rank, layer.out_features, False)
        adapters.append((layer, nn.Sequential(down, up).requires_grad_(False), alpha / rank))
        matrices |= {name + LORA_A: down.weight, name + LORA_B: up.weight}
    if weights:
        _load(matrices, source)
    return adapters


def _load(matrices: dict[str, Tensor], source: Pretrained) -> None:
    stored = read_weights(source.file(TENSORS_FILE).parent)
    found = {renamed(name, INNER_LLM_RENAMES): value for name, value in stored.items()}
    wrong = [name for name in found | matrices if name not in found.keys() & matrices.keys()]
    if wrong := wrong or [name for name in found if found[name].shape != matrices[name].shape]:
        problem = f"the adapter in {source.name} does not match its {CONFIG_FILE} and its LLM:{first_few(wrong)}"
        raise LowresError(problem, key=source.key, fix="merge it into the weights, and set `has_lora_adapter: false`")
    for name, matrix in matrices.items():
        matrix.data = found[name]


def _add_update(scale: float, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + layer.own_adapter(inputs[0]) * scale
