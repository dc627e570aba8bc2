"""The state that all parts of a worker share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowres.data.batching import Limits
from lowres.device.meters import Meter
from lowres.engines.base import Engine
from lowres.plan.plan import Plan
from lowres.run.saved_model import SavedModel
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
    limits: Limits  # start as the plan's; the probe and OOM recovery may lower them
    model: nn.Module  # without the engine's wrapper
    parent: SavedModel | None = None  # the weights of `init_from`, held open in case their run is moved or deleted

    def buffers(self) -> dict[str, Tensor]:
        """Copy the saved buffers, such as batch norm's, to the CPU. Ask the task, as an engine may replace them."""
        tensors = self.task.stored_tensors(self.model).items()
        return {
            name: it.to("cpu", torch.float32 if it.is_floating_point() else it.dtype, copy=True).contiguous()
            for name, it in tensors
            if not isinstance(it, nn.Parameter)
        }
