"""The optimizers that a profile can name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lowres.config.settings import Optimizer


def make_optimizer(
    name: Optimizer, model: nn.Module, weight_decay: float, rates: Mapping[str, float]
) -> torch.optim.Optimizer:
    """`rates` has, by the name of one of the model's children, its learning rate over that of the rest."""
    by_rate: dict[float, list[nn.Parameter]] = {}
    for path, parameter in model.named_parameters():
        if parameter.requires_grad:
            by_rate.setdefault(rates.get(path.partition(".")[0], 1.0), []).append(parameter)
    trainable = [{"params": parameters, "relative_rate": rate} for rate, parameters in by_rate.items()]
    if name in ("adamw", "sgd"):
        # Unfused, CUDA's default makes a temporary the size of all the trainable weights.
        kind = torch.optim.AdamW if name == "adamw" else torch.optim.SGD
        return kind(trainable, lr=0.0, weight_decay=weight_decay, fused=True)
    from bitsandbytes import optim

    lossy = optim.AdamW8bit if name == "adamw_8bit" else optim.PagedAdamW8bit
    return lossy(trainable, lr=0.0, weight_decay=weight_decay)


def set_learning_rate(optimizer: Any, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["relative_rate"]
