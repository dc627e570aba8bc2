"""Create an optimizer, and read or write its moments in fp32, so that a run can resume with another optimizer."""

import pkgutil
from typing import Any

import torch
from torch import Tensor, nn

from lowres.config.optimizers import BLOCK_SIZE, OptimizerSpec
from lowres.config.stage import Stage


def make_optimizer(spec: OptimizerSpec, model: nn.Module, stage: Stage) -> torch.optim.Optimizer:
    """Create the optimizer, with a parameter group for each learning rate. Rates are set per child of the model."""
    rates = {part: rate / stage.learning_rate for part, rate in stage.learning_rates if rate}
    by_rate: dict[float, list[nn.Parameter]] = {}
    for path, parameter in model.named_parameters():
        if parameter.requires_grad:
            by_rate.setdefault(rates.get(path.partition(".")[0], 1.0), []).append(parameter)
    groups = [{"params": parameters, "relative_rate": rate} for rate, parameters in by_rate.items()]
    return pkgutil.resolve_name(spec.class_path)(groups, lr=0.0, weight_decay=stage.weight_decay, **spec.options)


def set_learning_rate(optimizer: Any, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["relative_rate"]


def steps_taken(optimizer: torch.optim.Optimizer) -> int:
    return max((int(state.get("step", 0)) for state in optimizer.state.values()), default=0)


def read_moment(spec: OptimizerSpec, optimizer: torch.optim.Optimizer, weights: Tensor, name: str) -> Tensor:
    state, number = optimizer.state[weights], spec.moments.index(name) + 1
    if spec.library == "torch":
        return state[name]
    stored = state[f"state{number}"]  # bitsandbytes numbers its moments
    if stored.dtype != torch.uint8:  # it keeps small tensors in fp32
        return stored
    from bitsandbytes.functional import dequantize_blockwise

    scales, code = state[f"absmax{number}"], state[f"qmap{number}"]
    values = dequantize_blockwise(stored.to(weights.device), absmax=scales, code=code, blocksize=BLOCK_SIZE)
    return values.view_as(weights)


def write_moment(spec: OptimizerSpec, optimizer: Any, weights: Tensor, name: str, value: Tensor, steps: int) -> None:
    state, number = optimizer.state[weights], spec.moments.index(name) + 1
    value = value.detach().to(weights.device, copy=True)
    if spec.library == "torch":
        state |= {name: value, "step": torch.tensor(float(steps), device=weights.device)}
        return
    from bitsandbytes.functional import quantize_blockwise

    if not state:
        group = optimizer.param_groups[0]
        # `init_state` looks the tensor up in its group, which ZeRO-3 leaves empty between steps.
        original, group["params"] = group["params"], [weights]
        optimizer.init_state(group, weights, 0, 0)
        group["params"] = original
    state["step"] = steps
    stored = state[f"state{number}"]
    if stored.dtype == torch.uint8:
        value, quantized = quantize_blockwise(value, code=state[f"qmap{number}"], blocksize=BLOCK_SIZE)
        state[f"absmax{number}"].copy_(quantized.absmax)
    stored.copy_(value.view_as(stored))
