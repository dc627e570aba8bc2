"""torch and transformers make millions of objects as they are imported, none of them garbage."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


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
