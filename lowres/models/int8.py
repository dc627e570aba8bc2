"""A version of bitsandbytes's int8 layer that keeps no activations for the backward pass.

The stock layer keeps its input where gradient checkpointing cannot free it, though only a trainable weight needs it.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from bitsandbytes.nn import Linear8bitLt
from torch import Tensor, nn

_INT8_MAX = 127


class FrozenInt8Linear(Linear8bitLt):
    def __init__(self, stock: Linear8bitLt) -> None:
        super().__init__(stock.in_features, stock.out_features, bias=False, has_fp16_weights=False, device="meta")
        self.weight, self.bias, self.state = stock.weight, stock.bias, stock.state
        self.train(stock.training)

    def forward(self, x: Tensor) -> Tensor:
        return _Int8Matmul.apply(x, super().forward, self.state)


class _Int8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, stock_forward: Callable[[Tensor], Tensor], state: Any) -> Tensor:
        ctx.state, ctx.dtype = state, inputs.dtype
        # Detached, since the result is a view, and a caller may change it in place.
        return stock_forward(inputs.detach()).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight = ctx.state.CB.to(ctx.dtype).mul_(ctx.state.SCB[:, None] / _INT8_MAX)
        return gradient.to(ctx.dtype) @ weight, None, None


def replace_int8_layers(model: nn.Module) -> None:
    # On a GPU, each call would log that its input is cast to fp16.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear8bitLt):
            model.set_submodule(name, FrozenInt8Linear(layer))
