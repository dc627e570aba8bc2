"""An output layer for the LLM that computes the loss in chunks, so that it holds only a few tokens' logits at once.

torch's own `linear_cross_entropy` cannot soft-cap logits as Gemma does, and large vocabularies like Gemma's gain most.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lowres.models.token_rows import TokenRows

CHUNK = 128
# The gradient is computed before the loss scale is known, so it is scaled by this to avoid underflow in fp16.
_FP16_SCALE = 128.0


class ChunkedHead(nn.Module):
    def __init__(self, stock: nn.Linear, divisor: float, cap: float | None) -> None:
        """Take over the weights of `stock`. For the loss, logits are divided by `divisor` and soft-capped at `cap`."""
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias
        self._divisor, self._cap = divisor, cap
        self.new_rows: TokenRows | None = None

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return the logits or, given `targets`, their summed loss. All chunks run in one call: ZeRO-3 counts calls."""
        rows = self.new_rows
        if targets is None:
            logits = functional.linear(hidden, self.weight, self.bias)
            return rows.all_logits(hidden, logits, self.bias) if rows else logits
        device = hidden.device.type
        autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocasts else self.weight.dtype
        if self._divisor != 1:
            hidden = hidden / self._divisor
        bias = None if self.bias is None else self.bias / self._divisor
        hidden = hidden.to(dtype)

        def loss(new_weight: Tensor | None) -> Tensor:
            return _Loss.apply(hidden, self.weight, bias, new_weight, rows, targets, self._cap, torch.is_grad_enabled())

        return rows(loss) if rows else loss(None)


class _Loss(torch.autograd.Function):
    """Cross entropy that computes each chunk's gradient in the forward pass. Matmuls with `out=` bypass autocast."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        new_weight: Tensor | None,
        new: TokenRows | None,
        targets: Tensor,
        cap: float | None,
        train: bool,
    ) -> Tensor:
        dtypes = None, torch.float32, torch.float32, torch.float32
        grad_hidden, grad_weight, grad_bias, grad_new = (
            torch.zeros_like(tensor, dtype=dtype) if tensor is not None and train and needed else None
            for tensor, dtype, needed in zip(
                (hidden, weight, bias, new_weight), dtypes, ctx.needs_input_grad, strict=False
            )
        )
        scale = _FP16_SCALE if hidden.dtype == torch.float16 else 1.0
        weight = weight.to(hidden.dtype)
        new_weight = None if new_weight is None else new_weight.to(hidden.dtype)
        # The buffer has the same size for any batch, so that memory stays linear in the number of tokens.
        buffer = hidden.new_empty(CHUNK, len(weight))
        fp32_buffer = buffer.new_empty(CHUNK, new.vocabulary_size, dtype=torch.float32) if new else buffer.float()
        new_buffer = hidden.new_empty(CHUNK, len(new.ids) if new else 0)
        total = fp32_buffer.new_zeros(())
        for start in range(0, len(targets), CHUNK):
            rows, ids = hidden[start : start + CHUNK], targets[start : start + CHUNK, None]
            chunk, logits = buffer[: len(rows)], fp32_buffer[: len(rows)]
            torch.mm(rows, weight.t(), out=chunk)
            pretrained = logits[:, : len(weight)] if new else logits
            if fp32_buffer is not buffer:
                pretrained.copy_(chunk)
            if new and new_weight is not None:
                new_chunk = torch.mm(rows, new_weight.t(), out=new_buffer[: len(rows)])
                logits.index_copy_(1, new.ids, new_chunk.float())
            if bias is not None:
                pretrained += bias
            total += _loss_and_gradient_in_place(logits, ids, cap, scale)
            if grad_bias is not None:
                grad_bias += pretrained.sum(0) / scale
            if new:
                new_chunk.copy_(logits.index_select(1, new.ids))
                logits.index_fill_(1, new.ids, 0)  # the pretrained rows that they replace took no part
            if fp32_buffer is not buffer:
                chunk.copy_(pretrained)
            if grad_hidden is not None:
                grad_rows = torch.mm(chunk, weight, out=grad_hidden[start : start + CHUNK])
                if new_weight is not None:
                    grad_rows.addmm_(new_chunk, new_weight)
            if grad_weight is not None:
                _add_weight_gradient(grad_weight, chunk, rows, scale)
            if grad_new is not None:
                _add_weight_gradient(grad_new, new_chunk, rows, scale)
        ctx.gradients, ctx.scale = (grad_hidden, grad_weight, grad_bias, grad_new), scale
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factors = ctx.gradients, (factor / ctx.scale, factor, factor, factor)
        del ctx.gradients
        scaled = (
            None if gradient is None else gradient.float().mul_(by)
            for gradient, by in zip(gradients, factors, strict=True)
        )
        return *scaled, None, None, None, None


def _add_weight_gradient(total: Tensor, grad_logits: Tensor, hidden: Tensor, scale: float) -> None:
    if hidden.dtype == torch.float32:
        total.addmm_(grad_logits.t(), hidden)
    else:
        total += grad_logits.t() @ (hidden / scale)


def _loss_and_gradient_in_place(logits: Tensor, ids: Tensor, cap: float | None, scale: float) -> Tensor:
    """Return the summed cross entropy, and overwrite `logits` with its gradient times `scale`."""
    if cap:
        slope = logits.div_(cap).tanh_().square().neg_().add_(1)
        logits *= cap
    logits -= logits.amax(1, keepdim=True)
    target_logits = logits.gather(1, ids)
    sums = logits.exp_().sum(1, keepdim=True)
    logits.mul_(scale / sums).scatter_add_(1, ids, torch.full_like(target_logits, -scale))
    if cap:
        logits *= slope
    return (sums.log() - target_logits).sum()
