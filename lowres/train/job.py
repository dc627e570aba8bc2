"""What the parts of a worker share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowres.data.batching import Limits
from lowres.device.meters import Meter
from lowres.engines.base import Engine
from lowres.plan.plan import Plan
from lowres.tasks.protocol import TaskProtocol
from lowres.train.control import Control
from lowres.train.reporting import Reporter


@dataclass
class Job:
    plan: Plan
    task: TaskProtocol[Any]
    engine: Engine
    trained: dict[str, nn.Parameter]  # by stored name
    meter: Meter
    reporter: Reporter
    control: Control
    limits: Limits  # the plan's, lowered by the probe and by running out of memory
    model: nn.Module  # as the task built it

    def buffers(self) -> dict[str, Tensor]:
        """Those that are saved, such as batch norm's statistics, on the CPU. An engine may have replaced them."""
        tensors = self.task.stored_tensors(self.model).items()
        return {
            name: it.to("cpu", torch.float32 if it.is_floating_point() else it.dtype, copy=True).contiguous()
            for name, it in tensors
            if not isinstance(it, nn.Parameter)
        }
