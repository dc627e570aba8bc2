"""Fine-tune audio-LLMs on small GPUs."""

from lowres.api import launch_stages, load, plan_stage, training_arguments
from lowres.data.rows import BadRowError
from lowres.errors import LowresError
from lowres.tasks.user.base import FrontEnd, Task
from lowres.version import __version__

__all__ = [
    "BadRowError",
    "FrontEnd",
    "LowresError",
    "Task",
    "__version__",
    "launch_stages",
    "load",
    "plan_stage",
    "training_arguments",
]
