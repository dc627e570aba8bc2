"""The LLM's output layer, able to give the loss without ever holding more than a few tokens' logits.

torch's own `linear_cross_entropy` cannot cap logits as Gemma does, and a vocabulary like Gemma's needs this most.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CHUNK = 128
# The gradient is made before the loss scale is known, and small probabilities would vanish in fp16.
_FP16_LIFT = 128.0


class ChunkedHead(nn.Module):
    def __init__(self, stock: nn.Linear, divisor: float, cap: float | None) -> None:
        """The LLM divides its logits by `divisor`, and squeezes them to within `cap`."""
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias
        self._divisor, self._cap = divisor, cap

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """The stock layer's output or, given `targets`, their summed loss. In one call: ZeRO-3 counts them."""
        if targets is None:
            return functional.linear(hidden, self.weight, self.bias)
        device = hidden.device.type
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if casts else self.weight.dtype
        if self._divisor != 1:
            hidden = hidden / self._divisor
        bias = None if self.bias is None else self.bias / self._divisor
        return _Loss.apply(hidden.to(dtype), self.weight, bias, targets, self._cap, torch.is_grad_enabled())


class _Loss(torch.autograd.Function):
    """Each chunk's gradient is made while its logits are at hand. Products with `out=` escape autocast."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, cap: float | None, learns: bool
    ) -> Tensor:
        of_hidden, of_weight, of_bias = (
            torch.zeros_like(tensor, dtype=dtype) if tensor is not None and learns and needed else None
            for tensor, dtype, needed in zip(
                (hidden, weight, bias), (None, torch.float32, torch.float32), ctx.needs_input_grad, strict=False
            )
        )
        lift = _FP16_LIFT if hidden.dtype == torch.float16 else 1.0
        weight = weight.to(hidden.dtype)
        # Of one size whatever the batch, so that memory stays a straight line in the number of tokens.
        products = hidden.new_empty(CHUNK, len(weight))
        wide = products.float()
        total = wide.new_zeros(())
        for start in range(0, len(targets), CHUNK):
            rows, ids = hidden[start : start + CHUNK], targets[start : start + CHUNK, None]
            narrow, logits = products[: len(rows)], wide[: len(rows)]
            torch.mm(rows, weight.t(), out=narrow)
            if wide is not products:
                logits.copy_(narrow)
            if bias is not None:
                logits += bias
            total += _loss_leaving_gradient(logits, ids, cap, lift)
            if of_bias is not None:
                of_bias += logits.sum(0) / lift
            if wide is not products:
                narrow.copy_(logits)
            if of_hidden is not None:
                torch.mm(narrow, weight, out=of_hidden[start : start + CHUNK])
            if of_weight is not None and wide is products:
                of_weight.addmm_(narrow.t(), rows)
            elif of_weight is not None:
                of_weight += narrow.t() @ (rows / lift)
        ctx.gradients, ctx.lift = (of_hidden, of_weight, of_bias), lift
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factors = ctx.gradients, (factor / ctx.lift, factor, factor)
        del ctx.gradients
        scaled = (
            None if gradient is None else gradient.float().mul_(by)
            for gradient, by in zip(gradients, factors, strict=True)
        )
        return *scaled, None, None, None


def _loss_leaving_gradient(logits: Tensor, ids: Tensor, cap: float | None, lift: float) -> Tensor:
    """The summed cross entropy. `logits` becomes its gradient, times `lift`."""
    if cap:
        slope = logits.div_(cap).tanh_().square().neg_().add_(1)
        logits *= cap
    logits -= logits.amax(1, keepdim=True)
    chosen = logits.gather(1, ids)
    sums = logits.exp_().sum(1, keepdim=True)
    logits.mul_(lift / sums).scatter_add_(1, ids, torch.full_like(chosen, -lift))
    if cap:
        logits *= slope
    return (sums.log() - chosen).sum()
