"""What a meter saw."""

from dataclasses import dataclass


@dataclass
class Reading:
    """Bytes of tensors. `peak` and `reserved` are filled in when the watch ends."""

    before: int
    peak: int = 0
    reserved: int | None = None  # by CUDA's allocator
