"""Fine-tune audio-LLMs on small GPUs."""

__version__ = "0.1.0"

__all__ = ["__version__"]
