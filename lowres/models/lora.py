"""Add LoRA adapters with peft."""

import re
from collections.abc import Iterable
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn
from transformers.pytorch_utils import Conv1D

from lowres.config.stage import LoraSpec
from lowres.errors import LowresError, suggest
from lowres.models.quantizable import inner_linear_layers

ALL_LINEAR = "all-linear"
_USUAL_TARGETS = {"phi3": ["qkv_proj"]} | TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING


def usual_targets(model_type: str) -> list[str]:
    usual = _USUAL_TARGETS.get(model_type)
    # For a model with towers, peft has a regular expression that selects these two in its LLM.
    return list(usual) if usual and not isinstance(usual, str) else ["q_proj", "v_proj"]


def with_targets(spec: LoraSpec, usual: list[str] | tuple[str, ...]) -> LoraSpec:
    """Fill in the usual targets for the architecture, where the stage names none."""
    return spec.changed(targets=sorted(set(spec.targets or usual)))


def matching_layers(target: str, linear: Iterable[str]) -> set[str]:
    """Select the linear layers that a target names: those whose names end with it, or all of them."""
    return {name for name in linear if target.lower() == ALL_LINEAR or f".{unwrapped(name)}".endswith(f".{target}")}


def add_lora(model: Any, spec: LoraSpec | None, part: str = "LLM") -> list[nn.Parameter]:
    """Add adapters to `model` in place, and return their parameters. `part` names the model, for errors."""
    if spec is None:
        return []
    linear = inner_linear_layers(model)
    key = "encoder_lora" if part == "encoder" else "lora"
    chosen: set[str] = set()
    for target in spec.targets or ():
        # peft itself complains only if none of the targets matches.
        matches = matching_layers(target, linear)
        if not matches:
            raise LowresError(
                f"the LoRA target `{target}` matches no linear layer inside the {part}",
                key=f"{key}.targets",
                fix=suggest(target, dict.fromkeys(name.rpartition(".")[2] for name in (*linear, ALL_LINEAR))),
            )
        chosen |= matches
    config = LoraConfig(
        r=spec.rank,
        lora_alpha=spec.alpha,  # type: ignore[arg-type]
        lora_dropout=spec.dropout,
        target_modules="|".join(map(re.escape, sorted(chosen))),
        fan_in_fan_out=all(isinstance(linear[name], Conv1D) for name in chosen),
    )
    before = set(model.parameters())
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:  # peft refuses some layers, such as Mamba's `out_proj`
        problem = f"peft cannot adapt these layers of the {part}: {error}"
        raise LowresError(problem, key=f"{key}.targets", fix="list the other layers by name") from error
    return [parameter for parameter in model.parameters() if parameter not in before]


def set_trainable(
    part: nn.Module, adapters: list[nn.Parameter], *, learns: bool, whole: bool, skip: tuple[str, ...] = ()
) -> None:
    """Train the adapters, in fp32, if the part `learns`; and with `whole`, its own weights too, but for `skip`."""
    for name, parameter in part.named_parameters():
        parameter.requires_grad_(whole and not name.endswith(skip))
    for parameter in adapters:
        parameter.data = parameter.data.float()
        parameter.requires_grad_(learns)


def leave_casting_to_autocast(model: nn.Module) -> None:
    """Stop peft from casting each adapter's input to fp32, which autocast would only cast back."""
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False


def by_stored_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters by name, without peft's wrappers, so that names are the same with and without LoRA."""
    return {unwrapped(name): parameter for name, parameter in model.named_parameters()}


def unwrapped(name: str) -> str:
    return name.replace(".base_layer.", ".").replace(".default.", ".")
