"""Keep recurrent layers out of bf16's autocast.

Under any autocast, cuDNN runs them in fp16. bf16 training does not scale the loss, so small gradients would vanish.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


def exempt_recurrent_layers(model: nn.Module) -> None:
    """They then compute in the dtype of their weights."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            hooks = _WithoutAutocast()
            layer.register_forward_pre_hook(hooks.enter, with_kwargs=True)
            layer.register_forward_hook(hooks.leave, always_call=True)


class _WithoutAutocast:
    def __init__(self) -> None:
        self._context = ExitStack()

    def enter(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        weight = next(layer.parameters())
        self._context.enter_context(torch.autocast(weight.device.type, enabled=False))
        return _cast(args, weight.dtype), {name: _cast(value, weight.dtype) for name, value in kwargs.items()}

    def leave(self, *_: Any) -> None:
        self._context.close()


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor | PackedSequence):
        return value.to(dtype)
    return tuple(_cast(item, dtype) for item in value) if isinstance(value, tuple | list) else value
