"""Load a model for layer streaming, one weight at a time, so that neither the device nor the host holds all of it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lowres.config.settings import Settings
from lowres.device.precision import TORCH_DTYPES
from lowres.engines.spec import streamed_among
from lowres.models.checkpointing import transformer_layers
from lowres.models.converted_weights import ConvertedWeights
from lowres.models.loading_rules import loaded_dtypes, quantized_layers
from lowres.models.quantizable import QuantizablePart, keep_nf4_layout

_CPU = torch.device("cpu")


def load_for_streaming(part: QuantizablePart, settings: Settings, device: torch.device) -> Any:
    """Load the part onto the device, but for its streamed layers' matrices, which stay mapped from files.

    Those are the model's own files if they have the right dtype, and otherwise files in the cache.
    """
    model, dtype = part.load_mapped(), TORCH_DTYPES[settings.dtype]
    with init_empty_weights(include_buffers=False):
        reference = part.meta_model(dtype)
    dtypes = loaded_dtypes(reference, dtype)
    layers = streamed_among(transformer_layers(model), settings.layer_streaming)
    streamed = {parameter for layer in layers for parameter in layer.parameters() if parameter.dim() > 1}
    cache = ConvertedWeights(part.source.name, settings)
    quantized = quantized_layers(model) if settings.quantization == "nf4" else {}
    for name, parameter in model.named_parameters():
        if name.removesuffix(".weight") in quantized:
            continue
        if parameter not in streamed:
            # Copied even on the CPU, or it would keep its whole file mapped.
            parameter.data = parameter.data.to(device, dtypes[name], copy=True)
        elif parameter.dtype != dtypes[name]:
            parameter.data = cache.get(part.prefix + name, partial(_cast, parameter, dtypes[name]))["weight"]
    for name, linear in quantized.items():
        quantize = partial(_quantize, linear, dtype, device)
        if linear.weight in streamed:
            cached = partial(cache.get, part.prefix + name, quantize)
            model.set_submodule(name, _nf4_layer(linear, cached, dtype, _CPU))
        else:
            model.set_submodule(name, _nf4_layer(linear, quantize, dtype, device))
    if quantized:
        model.is_loaded_in_4bit = True  # peft chooses its kind of adapter by this
        keep_nf4_layout(model)
    _rebuild_buffers(model, reference, dtypes)
    return model


def _cast(weight: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    return {"weight": weight.data.to(dtype)}


def _matrix(linear: Any) -> Tensor:
    return linear.weight.data.t() if isinstance(linear, Conv1D) else linear.weight.data


def _quantize(linear: nn.Module, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """Quantize a layer's weight as `QuantizablePart.load` does, and return the tensors that bitsandbytes would save."""
    from bitsandbytes.functional import quantize_4bit  # slow to import

    weight = _matrix(linear).to(device, dtype).contiguous()
    packed, state = quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
    return {"weight": packed, **state.as_dict(packed=True)}


def _nf4_layer(linear: Any, read: Callable[[], dict[str, Tensor]], dtype: torch.dtype, device: torch.device) -> Any:
    from bitsandbytes.nn import Linear4bit, Params4bit

    outputs, inputs = _matrix(linear).shape
    layer, tensors = Linear4bit(inputs, outputs, False, dtype, quant_type="nf4", device="meta"), read()
    layer.weight = Params4bit.from_prequantized(tensors.pop("weight"), tensors, device=device, module=layer)
    layer.bias = linear.bias
    return layer.train(linear.training)


def _rebuild_buffers(model: nn.Module, reference: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    """Cast the saved buffers, and take the others from `reference`: Gemma's embedding scale has been rounded."""
    for name, buffer in reference.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        value = model.get_buffer(name).to(dtypes[name], copy=True) if name in dtypes else buffer
        setattr(model.get_submodule(owner), attribute, value)
