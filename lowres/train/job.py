"""What the parts of a worker share."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from lowres.data.batching import Limits
from lowres.engines.base import Engine
from lowres.engines.meter import Meter
from lowres.plan.plan import Plan
from lowres.tasks.protocol import Task
from lowres.train.control import Control
from lowres.train.reporting import Reporter


@dataclass
class Job:
    plan: Plan
    task: Task[Any]
    engine: Engine
    trained: dict[str, nn.Parameter]  # by stored name
    meter: Meter
    reporter: Reporter
    control: Control
    limits: Limits  # the plan's, lowered by the probe and by running out of memory
