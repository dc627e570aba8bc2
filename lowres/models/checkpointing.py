"""Gradient checkpointing: which activations layers keep for the backward pass, and which they recompute."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers.modeling_layers import GradientCheckpointingLayer

from lowres.engines.base import VARIANT
from lowres.errors import LowresError

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_QUANTIZED_MATMULS = ("bitsandbytes::gemm_4bit", "bitsandbytes::int8_scaled_mm", "bitsandbytes::int8_mixed_scaled_mm")


def transformer_layers(model: nn.Module) -> list[GradientCheckpointingLayer]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def checkpoint_layers(llm: Any, share: float, *, selective: bool = False) -> None:
    """Checkpoint this fraction of the layers fully. With `selective`, recompute the cheap parts of the others too.

    A model that does not support gradient checkpointing is left as it is, and the plan has a note about that.
    """
    if not (share or selective) or not llm.supports_gradient_checkpointing:
        return
    # Reentrant checkpointing gives LoRA no gradient when the layer's input needs none.
    llm.activation_checkpointing_enable({"use_reentrant": False})
    llm.disable_input_require_grads()
    layers = transformer_layers(llm)
    # The first layers stay checkpointed: when they are recomputed, the later layers' activations have been freed.
    for layer in layers[_checkpointed_count(share, layers) :]:
        layer.gradient_checkpointing = selective
        if selective:
            _checkpoint_selectively(layer, partial(_is_large_matmul, llm.config.get_text_config().hidden_size))


def checkpoint_part(part: Any, share: float, *, selective: bool = False) -> None:
    """Checkpoint this fraction of the layers of a part that is not an LLM.

    With `selective`, the others keep their attention and recompute their MLP, since its frames are many.
    """
    layers = transformer_layers(part)
    whole = _checkpointed_count(share, layers)
    for layer in layers[:whole]:
        _checkpoint_layer(layer)
    for layer in layers[whole:] * selective:
        _checkpoint_selectively(layer, partial(_is_part_of_attention, part.config.hidden_size))


def checkpoint_any(model: nn.Module, layers: Sequence[nn.Module], share: float) -> None:
    """Checkpoint this fraction of `layers` in a user's model."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    places = {layer: (stack, at) for stack in stacks for at, layer in enumerate(stack)}
    if outside := [type(layer).__name__ for layer in layers if layer not in places]:
        problem = f"`layers` gave a {outside[0]} that is in no ModuleList or Sequential of the model"
        raise LowresError(problem, key="task", fix="put it in one, or leave it out of `layers`")
    for layer in layers[: _checkpointed_count(share, layers)]:
        if isinstance(layer, GradientCheckpointingLayer):
            _checkpoint_layer(layer)
        else:
            stack, at = places[layer]
            stack[at] = _Recomputed(layer)


def wrap_training_forward(layer: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """In training, run `wrap(forward)` in place of the layer's `forward`, inside its checkpoint if it has one."""
    run = layer._gradient_checkpointing_func if layer.gradient_checkpointing else operator.call
    layer.gradient_checkpointing = True
    layer._gradient_checkpointing_func = lambda forward, *args: run(wrap(forward), *args)


def unwrapped_name(name: str) -> str:
    return name.replace(".recomputed_layer.", ".")


class _Recomputed(nn.Module):
    gradient_checkpointing = True

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.recomputed_layer = layer

    def __getattr__(self, name: str) -> Any:
        """Forward attributes to the wrapped layer, since torch's own transformer stacks read them."""
        inner = super().__getattr__("recomputed_layer")
        return inner if name == "recomputed_layer" else getattr(inner, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(self.recomputed_layer, **kwargs), *args, use_reentrant=False)


def _checkpointed_count(share: float, layers: Sequence[Any]) -> int:
    return math.ceil(share * len(layers) - 1e-6)


def _checkpoint_layer(layer: Any, **options: Any) -> None:
    """Checkpoint one layer. transformers has no public way to do so, so tests/test_speedups.py covers this one."""
    layer.gradient_checkpointing = True
    layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False, **options)


def _checkpoint_selectively(layer: GradientCheckpointingLayer, keeps: Callable[[Any, Sequence[Any]], bool]) -> None:
    def policy(_: Any, operation: Any, *args: Any, **__: Any) -> CheckpointPolicy:
        return CheckpointPolicy.MUST_SAVE if keeps(operation, args) else CheckpointPolicy.PREFER_RECOMPUTE

    _checkpoint_layer(layer, context_fn=partial(create_selective_checkpoint_contexts, policy))
    setattr(layer, VARIANT, "selective")


def _is_large_matmul(width: int, operation: Any, args: Sequence[Any]) -> bool:
    if operation in _MATMULS:
        inner = args[-1].shape[0]
    elif operation.name() in _QUANTIZED_MATMULS:
        inner = args[0].shape[-1]
    else:
        return False
    # A narrower matmul is LoRA's, and cheap. A wider one ends the layer, and recomputation stops before it.
    return width / 2 <= inner <= 2 * width


def _is_part_of_attention(width: int, operation: Any, args: Sequence[Any]) -> bool:
    if operation in _MATMULS:
        return args[-1].shape == (width, width)
    return operation.name().startswith("aten::_scaled_dot_product")
