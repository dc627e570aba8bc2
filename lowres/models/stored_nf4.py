"""Read checkpoints that are already in bitsandbytes's NF4.

The files say which layers are quantized. The config's list of the others is only used to plan without the files: its
names are those of the class and the transformers version that saved it, and often match no module that is loaded.
"""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from lowres.engines.zero.deepspeed_internals import loading_whole
from lowres.models.loading_rules import is_skipped, loaded_names, quantized_layers

_STATE = "quant_state.bitsandbytes__nf4"
# A quantized weight's scales and settings are stored beside it, under its name and one of these endings.
_BESIDE = re.compile(r"(?<=\.weight)\.((?:nested_)?(?:absmax|quant_map)|quant_state\.bitsandbytes__\w+)$")
_BLOCK = 64


class BadNf4Error(ValueError):
    """The files are not what bitsandbytes writes for their config."""


class Nf4Config(NamedTuple):
    skipped: tuple[str, ...]  # the modules that stayed unquantized, as `llm_int8_skip_modules` names them
    double: bool  # the scales are quantized too

    @property
    def bytes_per_weight(self) -> float:
        return 1 / 2 + (1 + 4 / 256 if self.double else 4) / _BLOCK

    def layers(self, model: Any, renames: Mapping[str, str] | None = None) -> dict[str, nn.Module]:
        """Return the layers of a model, or of one part of it, that the config says are in NF4."""
        renamed = loaded_names(model, [f"{name}.weight" for name in self.skipped], renames)
        skipped = [name.removesuffix("weight").removesuffix(".") for name in renamed.values()]
        return {name: layer for name, layer in quantized_layers(model).items() if not is_skipped(name, skipped)}


def quantization_name(settings: Mapping[str, Any]) -> str:
    """Name the method of a config's `quantization_config`."""
    if settings.get("load_in_4bit"):
        return str(settings.get("bnb_4bit_quant_type", "fp4"))
    return "int8" if settings.get("load_in_8bit") else str(settings.get("quant_method", "an unknown format"))


def weight_of(name: str) -> str:
    """Return the name of the weight that a stored tensor belongs to: its own, unless it is a scale or a setting."""
    return _BESIDE.sub("", name)


def dequantized(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with each quantized weight, and all that is stored beside it, as one fp32 matrix."""
    return {
        name: _dequantize(stored[name], beside, torch.float32) if beside else stored[name]
        for name, beside in _beside_each(stored).items()
    }


def from_stored(
    model_class: Any,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    stored: Mapping[str, Tensor],
    renames: Mapping[str, str] | None,
    *,
    keep_codes: bool,
    trusted: bool,
) -> tuple[Any, dict[str, Any]]:
    """Load an ordinary model on the CPU from these tensors. Return it with transformers' report of the load.

    With `keep_codes`, the layers that lowres would quantize keep their stored codes. All others are dequantized.
    """
    config, weights = _without_quantization(config), _beside_each(stored)
    if not any(weights.values()):
        raise BadNf4Error("its config.json has a `quantization_config`, but none of its weights is quantized")
    with loading_whole():
        with torch.device("meta"):
            is_auto = not issubclass(model_class, nn.Module)
            empty = model_class.from_config(config, trust_remote_code=trusted) if is_auto else model_class(config)
        shapes, modules = {name: it.shape for name, it in empty.state_dict().items()}, dict(empty.named_modules())
        kept, codes, state = quantized_layers(empty) if keep_codes else {}, {}, {}
        for name, loaded in loaded_names(empty, weights, renames).items():
            layer = loaded.removesuffix(".weight")
            if loaded not in shapes:
                continue
            if not weights[name]:
                state[name] = stored[name]
            elif layer in kept:
                codes[layer] = {"weight": stored[name].view(torch.uint8), **weights[name]}
                state[name] = torch.zeros((), dtype=dtype).expand(shapes[loaded])  # a placeholder that takes no memory
            else:
                matrix = _dequantize(stored[name], weights[name], dtype)
                state[name] = matrix.t().contiguous() if isinstance(modules.get(layer), Conv1D) else matrix
        model, report = type(empty).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            key_mapping=renames,
            output_loading_info=True,
            use_kernels=False,
        )
    for layer, tensors in codes.items():
        model.set_submodule(layer, nf4_layer(model.get_submodule(layer), tensors, dtype, torch.device("cpu")))
    if codes:
        model.is_loaded_in_4bit = True  # peft chooses its kind of adapter by this
    return model, report


def matrix_of(linear: Any) -> Tensor:
    """Return a layer's weight as (outputs, inputs)."""
    return linear.weight.data.t() if isinstance(linear, Conv1D) else linear.weight.data


def nf4_layer(linear: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device) -> Any:
    """Make the layer that replaces `linear` from the tensors that bitsandbytes saves, without copying them."""
    from bitsandbytes.nn import Linear4bit, Params4bit  # slow to import

    (outputs, inputs), beside = matrix_of(linear).shape, dict(tensors)
    layer: Any = Linear4bit(inputs, outputs, False, dtype, quant_type="nf4", device="meta")
    layer.weight = Params4bit.from_prequantized(beside.pop("weight"), beside, device=device, module=layer)
    if (found := list(layer.quant_state.shape)) != [outputs, inputs]:
        raise BadNf4Error(f"a quantized weight is {found}, where its config.json needs {[outputs, inputs]}")
    layer.quant_state.dtype = dtype  # the backward pass dequantizes to this
    layer.bias = linear.bias
    return layer.train(linear.training)


def store_codes_as(model: nn.Module, dtype: torch.dtype) -> None:
    """Hold the same bytes in tensors of `dtype`: ZeRO-3 gathers and offloads weights in buffers of one dtype."""
    layer: Any
    for layer in model.modules():
        if getattr(layer, "quant_state", None):
            # Copied, since in its file it may start at any byte.
            layer.weight.data = layer.weight.data.flatten().clone().view(dtype)[:, None]
            layer.quant_storage = layer.weight.quant_storage = dtype


def _beside_each(stored: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Return the tensors that are stored beside each weight, by their endings. An unquantized weight has none."""
    found: dict[str, dict[str, Tensor]] = {weight_of(name): {} for name in stored}
    for name, tensor in stored.items():
        if ending := _BESIDE.search(name):
            found[weight_of(name)][ending[1]] = tensor
    for name, beside in found.items():
        if name not in stored or not _is_complete(stored[name], beside):
            raise BadNf4Error(f"`{name}` is quantized, but is not a complete weight in NF4")
    return found


def _is_complete(weight: Tensor, endings: Collection[str]) -> bool:
    if not endings:
        return weight.dtype != torch.uint8 or weight.shape[1:] != (1,)
    plain = {_STATE, "absmax", "quant_map"}
    return set(endings) in (plain, plain | {"nested_absmax", "nested_quant_map"})


def _dequantize(codes: Tensor, beside: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit  # slow to import

    state = QuantState.from_dict(dict(beside), codes.device)
    state.dtype = dtype
    return dequantize_4bit(codes.view(torch.uint8), state)


def _without_quantization(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for section in (config, config.get_text_config(decoder=True)):
        vars(section).pop("quantization_config", None)
    return config
