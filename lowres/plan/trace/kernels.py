"""Imitate the allocations of the real run's kernels, where they differ from the CPU kernels that a trace uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lowres.config.gpus import Gpu
from lowres.config.settings import Settings
from lowres.engines.registry import engine_spec

FLASH_MAX_HEAD_WIDTH = 256

# CUDA's autocast runs these in fp32, and the CPU's does not.
_FP32_ON_CUDA = {
    functional.layer_norm,
    functional.group_norm,
    functional.softmax,
    functional.log_softmax,
    functional.softplus,
    Tensor.__pow__,
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in ("softmax", "pow", "rsqrt", "exp", "log", "cumsum")
    ),
}


class Kernels(TorchFunctionMode):
    """A mode that makes torch functions allocate as they would in the real run.

    `gpu` is None for a run on the CPU. A `stock` model has bitsandbytes's own int8 layers, not lowres's.
    """

    def __init__(self, settings: Settings, gpu: Gpu | None, *, stock: bool) -> None:
        super().__init__()
        self._int8 = settings.quantization == "int8"
        self._keeps_inputs = self._int8 and stock
        self._sharded = engine_spec(settings).shards_weights
        self._gpu = gpu
        self.quantized: set[torch.nn.Parameter] = set()
        self._replacements: dict[Any, Callable[..., Any]] = {
            functional.linear: self._linear,
            torch.addmm: self._addmm,
            functional.ctc_loss: _ctc_loss,
        }
        if gpu:
            self._replacements[functional.scaled_dot_product_attention] = self._attention
            self._replacements[functional.dropout] = _dropout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._gpu and func in _FP32_ON_CUDA and torch.is_autocast_enabled("cpu") and kwargs.get("dtype") is None:
            args = [_as_fp32(value) for value in args]
            kwargs = {name: _as_fp32(value) for name, value in kwargs.items()}
        return self._replacements.get(func, func)(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight in self.quantized:
            return _QuantizedProduct.apply(input, weight.t(), self._int8, self._keeps_inputs)
        output = functional.linear(input, weight, bias)
        # DeepSpeed's linear layer keeps its input even when its weight is frozen.
        return _SaveForBackward.apply(output, input) if self._sharded and output.requires_grad else output

    def _addmm(self, bias: Tensor, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if weight in self.quantized:  # GPT-2's Conv1D, which bitsandbytes also replaces
            return _QuantizedProduct.apply(input, weight, self._int8, self._keeps_inputs)
        return torch.addmm(bias, input, weight, **options)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *rest: Any,
        **options: Any,
    ) -> Tensor:
        assert self._gpu
        flash = (
            (query.dtype != torch.float32 or torch.is_autocast_enabled("cpu"))
            and self._gpu.has_flash_attention
            and attn_mask is None
            and query.shape[-1] <= FLASH_MAX_HEAD_WIDTH
        )
        # The memory-efficient kernel takes masks, fp32 and old cards, but not grouped heads.
        if flash or query.shape[-3] == key.shape[-3]:
            # Both allocate what the CPU's fused kernel does, and their dropout takes no memory.
            return functional.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *rest, **options)
        with sdpa_kernel(SDPBackend.MATH):
            return functional.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, *rest, **options)


def _as_fp32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Imitate CUDA's dropout, whose mask takes one byte per element. The CPU's mask is of floats."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _ctc_loss(log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, **options: Any) -> Tensor:
    losses = _CtcLattice.apply(log_probs.float(), int(torch.as_tensor(target_lengths).max()))
    return losses if options.get("reduction") == "none" else losses.sum()


class _CtcLattice(torch.autograd.Function):
    """The allocations of the CTC loss, whose backward pass has no meta kernel in torch."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, labels: int) -> Tensor:
        ctx.save_for_backward(log_probs, log_probs.new_empty((*log_probs.shape[:-1], 2 * labels + 1)))
        return log_probs.new_empty(log_probs.shape[1:-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        log_probs, alpha = ctx.saved_tensors
        _beta = torch.empty_like(alpha)
        return torch.empty_like(log_probs), None


class _SaveForBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, kept: Tensor) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors  # a checkpointed layer recomputes it now
        return gradient, None


class _QuantizedProduct(torch.autograd.Function):
    """The allocations of bitsandbytes's MatMul4Bit and MatMul8bitLt. `weight` is (inputs, outputs)."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, int8: bool, keeps_input: bool) -> Tensor:
        if int8:
            scratch = [input.to(torch.int8), input.new_empty((*input.shape[:-1], weight.shape[1]), dtype=torch.int32)]
        else:
            scratch = [torch.empty_like(weight)]
        # bitsandbytes keeps the input without save_for_backward, so checkpointing does not free it.
        ctx.input = input if keeps_input else None
        ctx.weight, ctx.dtype = weight, input.dtype
        with torch.autocast("cpu", enabled=False):
            output = (input.to(weight.dtype) @ weight).to(input.dtype)
        del scratch
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient @ torch.empty_like(ctx.weight, dtype=ctx.dtype).t(), None, None, None
