"""Set up third-party libraries: stop them from downloading or compiling kernels, and import them faster."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_DEFAULTS = {
    # On CUDA, transformers would swap layers for kernels from the Hub, which the planner has not traced.
    "USE_HUB_KERNELS": "0",
    # On some CPUs, importing bitsandbytes downloads this kernel. A local path that lacks it prevents that.
    "LOCAL_KERNELS": f"kernels-community/quantization-bitsandbytes={os.devnull}",
    # torch would send some matrix products to Triton, which needs a C compiler.
    "TORCH_DISABLE_NATIVE_JIT": "1",
}


def library_environment() -> dict[str, str]:
    """Return the libraries' environment variables for a worker. Values that the user has set are kept."""
    return {name: os.environ.get(name) or value for name, value in _DEFAULTS.items()}


def silence_bitsandbytes() -> None:
    """Hide bitsandbytes' warning, on import, about the kernel that LOCAL_KERNELS stops it from downloading."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


@contextmanager
def built_in_kernels_only() -> Iterator[None]:
    """Set the environment variables inside the block. The libraries read them on import, and when a model loads."""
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
    """Pause garbage collection during large imports, then freeze their objects. This saves 1-2 s at start and exit."""
    if "peft" in sys.modules:  # peft is imported last, so the others are loaded too
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
