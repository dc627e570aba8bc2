"""The optimizers that a profile can name."""

import torch
from torch import nn

from lowres.config.settings import Optimizer


def make_optimizer(name: Optimizer, model: nn.Module, weight_decay: float) -> torch.optim.Optimizer:
    """The engine sets the learning rate at each step."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if name in ("adamw", "sgd"):
        # Unfused, CUDA's default makes a temporary the size of all the trainable weights.
        kind = torch.optim.AdamW if name == "adamw" else torch.optim.SGD
        return kind(trainable, lr=0.0, weight_decay=weight_decay, fused=True)
    from bitsandbytes import optim

    lossy = optim.AdamW8bit if name == "adamw_8bit" else optim.PagedAdamW8bit
    return lossy(trainable, lr=0.0, weight_decay=weight_decay)
