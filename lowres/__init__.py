"""Fine-tune audio-LLMs on small GPUs."""

from lowres.api import load
from lowres.version import __version__

__all__ = ["__version__", "load"]
