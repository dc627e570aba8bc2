"""All that lowres asks of CUDA directly. Tests replace `visible_gpus`."""

import torch

from lowres.config.gpus import Gpu


def visible_gpus() -> list[Gpu]:
    if not torch.cuda.is_available():
        return []
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return [Gpu(card.name, card.total_memory, card.major + card.minor / 10) for card in cards]
