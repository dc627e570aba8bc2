"""The optimizers that a profile can name."""

import torch
from torch import nn

from lowres.config.settings import Optimizer


def make_optimizer(name: Optimizer, model: nn.Module, weight_decay: float) -> torch.optim.Optimizer:
    """The engine sets the learning rate at each step."""
    kind: type[torch.optim.Optimizer]
    if name in ("adamw", "sgd"):
        kind = torch.optim.AdamW if name == "adamw" else torch.optim.SGD
    else:
        from bitsandbytes import optim

        kind = optim.AdamW8bit if name == "adamw_8bit" else optim.PagedAdamW8bit
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return kind(trainable, lr=0.0, weight_decay=weight_decay)
