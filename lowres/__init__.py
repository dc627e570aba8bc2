"""Fine-tune audio-LLMs on small GPUs."""

from lowres.api import load, training_arguments
from lowres.data.rows import BadRowError
from lowres.tasks.user.base import Task
from lowres.version import __version__

__all__ = ["BadRowError", "Task", "__version__", "load", "training_arguments"]
