"""Environment variables that keep the libraries from downloading or compiling kernels of their own accord."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_DEFAULTS = {
    # On CUDA, transformers would swap layers for kernels from the Hub, which the planner has not traced.
    "USE_HUB_KERNELS": "0",
    # On some CPUs, importing bitsandbytes asks the Hub for this one. Given a folder without it, it does without.
    "LOCAL_KERNELS": f"kernels-community/quantization-bitsandbytes={os.devnull}",
    # torch would send some matrix products to Triton, which needs a C compiler.
    "TORCH_DISABLE_NATIVE_JIT": "1",
}


def library_environment() -> dict[str, str]:
    """A value that the user has set wins."""
    return {name: os.environ.get(name) or value for name, value in _DEFAULTS.items()}


def silence_bitsandbytes() -> None:
    """It warns, on import, that it lacks the kernel that LOCAL_KERNELS keeps from it."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


@contextmanager
def built_in_kernels_only() -> Iterator[None]:
    """Set the variables for a while. The libraries read them as they are imported, and as a model loads."""
    added = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
    os.environ.update(added)
    silence_bitsandbytes()
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Keeping the collector off them saves a second or two, at the start and at exit."""
    if "peft" in sys.modules:  # which comes last
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
