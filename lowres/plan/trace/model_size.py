"""Count a model's tensors, as they would be stored on a device."""

from collections.abc import Callable, Iterator

from torch import nn

from lowres.config.settings import Quantization
from lowres.engines.base import FP32_SCALES, GATHER_WHOLE, LOADED_WHOLE, QUANTIZABLE
from lowres.engines.spec import LayerStack, ModelSize
from lowres.engines.streaming import streamable_layers
from lowres.engines.zero.config import Buckets

# NF4 has a one-byte scale for each 64 weights, and an fp32 scale for each 256 of those.
_NF4_BLOCK = 64
_NF4_SCALE_BYTES = (1 + 4 / 256) / _NF4_BLOCK


def model_size_of(model: nn.Module, quantization: Quantization) -> ModelSize:
    quantized = quantized_weights(model, quantization)

    wide = {it.get_parameter("weight") for it in model.modules() if getattr(it, FP32_SCALES, False)}

    def scale_bytes(weight: nn.Parameter) -> float:
        if quantization != "nf4":
            return 4 * len(weight)
        return weight.numel() * (4 / _NF4_BLOCK if weight in wide else _NF4_SCALE_BYTES)

    def stored(parameter: nn.Parameter) -> int:
        weights_per_byte = 2 if quantization == "nf4" else 1
        return parameter.nbytes if parameter not in quantized else parameter.numel() // weights_per_byte

    def held_by(module: nn.Module, *, children: bool) -> int:
        return sum(map(stored, module.parameters(recurse=children)))

    def streamed(parameter: nn.Parameter) -> int:
        width = 4 if parameter in wide else 1
        return stored(parameter) + (parameter in quantized) * width * parameter.numel() // _NF4_BLOCK

    parameters = list(model.parameters())
    trainable = [parameter.numel() for parameter in parameters if parameter.requires_grad]
    scales = sum(map(scale_bytes, quantized))
    # transformers does not shard a quantized model as it loads it.
    whole = [model] if quantized else [module for module in model.modules() if getattr(module, LOADED_WHOLE, False)]
    total = sum(parameter.numel() for parameter in parameters)
    small = Buckets.of(sum(trainable), total).persistent
    return ModelSize(
        total=total,
        persistent_bytes=sum(stored(parameter) for parameter in parameters if parameter.numel() <= small),
        trainable=sum(trainable),
        largest=max((parameter.numel() for parameter in parameters), default=0),
        largest_trainable=max(trainable, default=0),
        frozen_bytes=sum(stored(parameter) for parameter in parameters if not parameter.requires_grad),
        unshardable_bytes=round(scales) + sum(buffer.nbytes for buffer in model.buffers()),
        largest_gather_bytes=max(
            held_by(part, children=getattr(part, GATHER_WHOLE, False)) for part in model.modules()
        ),
        largest_layer_bytes=max((held_by(layer, children=True) for layer in checkpointed_layers(model)), default=0),
        loaded_whole_bytes=sum(held_by(module, children=True) for module in whole),
        staging_bytes=max((weight.nbytes for weight in quantized), default=0),
        quantized_layers=len(quantized),
        stacks=tuple(_layer_stacks(model, streamed)),
    )


def _layer_stacks(model: nn.Module, streamed_bytes: Callable[[nn.Parameter], int]) -> Iterator[LayerStack]:
    """Describe each part's streamable layers. The parts run in the order in which the model holds them."""
    differentiated = False
    for part in model.children():
        differentiated |= any(parameter.requires_grad for parameter in part.parameters())
        sizes = tuple(sum(map(streamed_bytes, weights)) for weights in streamable_layers(part).values())
        if any(sizes):
            # Encoders load whole, on each rank. Those that ZeRO-3 gathers whole take one clip at a time.
            per_example, mapped = getattr(part, GATHER_WHOLE, False), not getattr(part, LOADED_WHOLE, False)
            yield LayerStack(sizes, differentiated, per_example, mapped)


def quantized_weights(model: nn.Module, quantization: Quantization) -> set[nn.Parameter]:
    if quantization == "none":
        return set()
    return {module.get_parameter("weight") for module in model.modules() if getattr(module, QUANTIZABLE, False)}


def checkpointed_layers(model: nn.Module) -> list[nn.Module]:
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    return [layer for stack in stacks for layer in stack if getattr(layer, "gradient_checkpointing", False)]
