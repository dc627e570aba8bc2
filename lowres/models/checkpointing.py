"""What layers keep for the backward pass, and what they compute again."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers.modeling_layers import GradientCheckpointingLayer

from lowres.engines.base import VARIANT

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_QUANTIZED_PRODUCTS = ("bitsandbytes::gemm_4bit", "bitsandbytes::int8_scaled_mm", "bitsandbytes::int8_mixed_scaled_mm")


def checkpoint_layers(llm: Any, share: float, *, selective: bool = False) -> None:
    """Recompute this share of the layers whole and, if `selective`, the cheap parts of the others.

    The planner notes a model that cannot.
    """
    if not (share or selective) or not llm.supports_gradient_checkpointing:
        return
    # The reentrant kind gives LoRA no gradient when the layer's input needs none.
    llm.activation_checkpointing_enable({"use_reentrant": False})
    llm.disable_input_require_grads()
    layers = [module for module in llm.modules() if isinstance(module, GradientCheckpointingLayer)]
    # The first ones: by the time that they are recomputed, the later layers' activations have been freed.
    for layer in layers[_whole(share, layers) :]:
        layer.gradient_checkpointing = selective
        if selective:
            _keep_only_products(layer, llm.config.get_text_config().hidden_size)


def checkpoint_encoder(encoder: nn.Module, share: float) -> None:
    layers = [module for module in encoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers[: _whole(share, layers)]:
        _recompute(layer)


def _whole(share: float, layers: list[Any]) -> int:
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
