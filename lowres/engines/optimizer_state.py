"""Adam's two moments in fp32, whichever way an optimizer holds them. This is what lets a run change optimizer."""

from typing import Any

import torch
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")
_BLOCK = 256  # bitsandbytes's 8-bit optimizers scale each block of this many


def steps_taken(optimizer: torch.optim.Optimizer) -> int:
    return max((int(state.get("step", 0)) for state in optimizer.state.values()), default=0)


def read_moment(optimizer: torch.optim.Optimizer, weights: Tensor, name: str) -> Tensor:
    state, number = optimizer.state[weights], MOMENTS.index(name) + 1
    if name in state:
        return state[name]
    held = state[f"state{number}"]
    if held.dtype != torch.uint8:  # a small tensor
        return held
    from bitsandbytes.functional import dequantize_blockwise

    scales, code = state[f"absmax{number}"], state[f"qmap{number}"]
    return dequantize_blockwise(held.to(weights.device), absmax=scales, code=code, blocksize=_BLOCK).view_as(weights)


def write_moment(optimizer: Any, weights: Tensor, name: str, value: Tensor, steps: int) -> None:
    state, number = optimizer.state[weights], MOMENTS.index(name) + 1
    value = value.detach().to(weights.device, copy=True)
    if isinstance(optimizer, torch.optim.AdamW):
        state |= {name: value, "step": torch.tensor(float(steps), device=weights.device)}
        return
    from bitsandbytes.functional import quantize_blockwise

    if not state:
        group = optimizer.param_groups[0]
        # It looks the tensor up in its group, which ZeRO-3 leaves empty between steps.
        listed, group["params"] = group["params"], [weights]
        optimizer.init_state(group, weights, 0, 0)
        group["params"] = listed
    state["step"] = steps
    held = state[f"state{number}"]
    if held.dtype == torch.uint8:
        value, quantized = quantize_blockwise(value, code=state[f"qmap{number}"], blocksize=_BLOCK)
        state[f"absmax{number}"].copy_(quantized.absmax)
    held.copy_(value.view_as(held))
