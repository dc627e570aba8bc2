"""Warn about the two causes of growing memory use: leaked tensors, and fragmentation."""

from collections import deque

from lowres.config.sizes import format_bytes

_WINDOW = 20
# The ratio of reserved to live memory. Its overhead is twice what the plan allows for.
_FRAGMENTED = 1.2


def fragmentation_warning(live: int | None, reserved: int | None) -> str | None:
    """Return a warning if memory is fragmented. Call it after an OOM, when the allocator has freed all that it can."""
    if not live or not reserved or reserved < _FRAGMENTED * live:
        return None
    return (
        f"warning: {format_bytes(reserved - live)} is reserved but unused, with {format_bytes(live)} in tensors; "
        "this is fragmentation, not a leak, so keep `expandable_segments:True` in PYTORCH_CUDA_ALLOC_CONF"
    )


class LeakDetector:
    """Detects leaks. Only weights and optimizer state live between steps, so a window's minimum should not rise."""

    def __init__(self) -> None:
        self._live: deque[int] = deque(maxlen=3 * _WINDOW)
        self._warned = False

    def warning(self, live: int | None) -> str | None:
        if live is None or self._warned:
            return None
        self._live.append(live)
        if len(self._live) < 3 * _WINDOW:
            return None
        readings = list(self._live)
        first, second, third = (min(readings[at : at + _WINDOW]) for at in range(0, 3 * _WINDOW, _WINDOW))
        self._warned = first < second < third
        if not self._warned:
            return None
        return (
            f"warning: live tensors grow from step to step, by {format_bytes(third - first)} in {2 * _WINDOW} steps; "
            "this is a leak, not fragmentation, and smaller micro-batches will not fix it"
        )
