"""Load a model for layer streaming, one weight at a time, so that neither the device nor the host holds all of it."""

from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from lowres.config.settings import Settings
from lowres.device.precision import TORCH_DTYPES
from lowres.engines.spec import streamed_among
from lowres.models.checkpointing import transformer_layers
from lowres.models.converted_weights import ConvertedWeights
from lowres.models.loading_rules import loaded_dtypes, quantized_layers
from lowres.models.quantizable import QuantizablePart, keep_nf4_layout
from lowres.models.stored_nf4 import matrix_of, nf4_layer

_CPU = torch.device("cpu")


def load_for_streaming(part: QuantizablePart, settings: Settings, device: torch.device) -> Any:
    """Load the part onto the device, but for its streamed layers' matrices, which stay mapped from files.

    Those are the model's own files if they have the right dtype, and otherwise files in the cache.
    """
    dtype, source = TORCH_DTYPES[settings.dtype], part.source
    model = part.load(dtype, settings.quantization, _CPU) if source.nf4 else part.load_mapped()
    # Of files in NF4 only the codes are sure to be mapped: loading may have cast or dequantized the rest.
    in_memory = source.nf4 and (settings.quantization != "nf4" or source.declared_dtype() != dtype)
    with init_empty_weights(include_buffers=False):
        reference = part.meta_model(dtype)
    dtypes = loaded_dtypes(reference, dtype)
    layers = streamed_among(transformer_layers(model), settings.layer_streaming)
    streamed = {parameter for layer in layers for parameter in layer.parameters() if parameter.dim() > 1}
    cache = ConvertedWeights(source.name, settings)
    quantized = quantized_layers(model) if settings.quantization == "nf4" and not source.nf4 else {}
    for name, parameter in model.named_parameters():
        if name.removesuffix(".weight") in quantized or hasattr(parameter, "quant_state"):
            continue
        if parameter not in streamed:
            # Copied even on the CPU, or it would keep its whole file mapped.
            parameter.data = parameter.data.to(device, dtypes[name], copy=True)
        elif parameter.dtype != dtypes[name] or in_memory:
            parameter.data = cache.get(part.prefix + name, partial(_cast, parameter, dtypes[name]))["weight"]
    for name, linear in quantized.items():
        quantize = partial(_quantize, linear, dtype, device)
        if linear.weight in streamed:
            model.set_submodule(name, nf4_layer(linear, cache.get(part.prefix + name, quantize), dtype, _CPU))
        else:
            model.set_submodule(name, nf4_layer(linear, quantize(), dtype, device))
    if quantized:
        model.is_loaded_in_4bit = True  # peft chooses its kind of adapter by this
        keep_nf4_layout(model)
    _rebuild_buffers(model, reference, dtypes)
    return model


def _cast(weight: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    return {"weight": weight.data.to(dtype)}


def _quantize(linear: nn.Module, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """Quantize a layer's weight as `QuantizablePart.load` does, and return the tensors that bitsandbytes would save."""
    from bitsandbytes.functional import quantize_4bit  # slow to import

    weight = matrix_of(linear).to(device, dtype).contiguous()
    packed, state = quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
    return {"weight": packed, **state.as_dict(packed=True)}


def _rebuild_buffers(model: nn.Module, reference: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    """Cast the saved buffers, and take the others from `reference`: Gemma's embedding scale has been rounded."""
    for name, buffer in reference.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        value = model.get_buffer(name).to(dtypes[name], copy=True) if name in dtypes else buffer
        setattr(model.get_submodule(owner), attribute, value)
