"""What layers keep for the backward pass, and what they compute again."""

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

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_QUANTIZED_PRODUCTS = ("bitsandbytes::gemm_4bit", "bitsandbytes::int8_scaled_mm", "bitsandbytes::int8_mixed_scaled_mm")


def transformer_layers(model: nn.Module) -> list[GradientCheckpointingLayer]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def checkpoint_layers(llm: Any, share: float, *, selective: bool = False) -> None:
    """Recompute this share of the layers whole and, if `selective`, the cheap parts of the others.

    The planner notes a model that cannot.
    """
    if not (share or selective) or not llm.supports_gradient_checkpointing:
        return
    # The reentrant kind gives LoRA no gradient when the layer's input needs none.
    llm.activation_checkpointing_enable({"use_reentrant": False})
    llm.disable_input_require_grads()
    layers = transformer_layers(llm)
    # The first ones: by the time that they are recomputed, the later layers' activations have been freed.
    for layer in layers[_whole(share, layers) :]:
        layer.gradient_checkpointing = selective
        if selective:
            _keep_only_products(layer, llm.config.get_text_config().hidden_size)


def checkpoint_encoder(encoder: nn.Module, share: float) -> None:
    layers = transformer_layers(encoder)
    for layer in layers[: _whole(share, layers)]:
        _recompute(layer)


def checkpoint_any(model: nn.Module, layers: Sequence[nn.Module], share: float) -> None:
    """For a model that is not lowres's own. `layers` are those that may be recomputed."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    places = {layer: (stack, at) for stack in stacks for at, layer in enumerate(stack)}
    if strays := [type(layer).__name__ for layer in layers if layer not in places]:
        problem = f"`layers` gave a {strays[0]} that is in no ModuleList or Sequential of the model"
        raise LowresError(problem, key="task", fix="put it in one, or leave it out")
    for layer in layers[: _whole(share, layers)]:
        if isinstance(layer, GradientCheckpointingLayer):
            _recompute(layer)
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
        """torch's own stacks look inside their layers."""
        inner = super().__getattr__("recomputed_layer")
        return inner if name == "recomputed_layer" else getattr(inner, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(self.recomputed_layer, **kwargs), *args, use_reentrant=False)


def _whole(share: float, layers: Sequence[Any]) -> int:
    return math.ceil(share * len(layers) - 1e-6)


def _recompute(layer: Any, **options: Any) -> None:
    """transformers has no public way to checkpoint layers differently. tests/test_speedups.py covers this one."""
    layer.gradient_checkpointing = True
    layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False, **options)


def _keep_only_products(layer: GradientCheckpointingLayer, width: int) -> None:
    _recompute(layer, context_fn=partial(create_selective_checkpoint_contexts, partial(_policy, width)))
    setattr(layer, VARIANT, "selective")


def _policy(width: int, _: Any, operation: Any, *args: Any, **__: Any) -> CheckpointPolicy:
    if operation in _PRODUCTS:
        inner = args[-1].shape[0]
    elif operation.name() in _QUANTIZED_PRODUCTS:
        inner = args[0].shape[-1]
    else:
        return CheckpointPolicy.PREFER_RECOMPUTE
    # A narrower product is LoRA's, and cheap. A wider one ends the layer, and recomputing stops short of it.
    return CheckpointPolicy.MUST_SAVE if width / 2 <= inner <= 2 * width else CheckpointPolicy.PREFER_RECOMPUTE
