"""A count of the bytes in live tensors."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

# CUDA's allocator hands out multiples of this.
GRANULE = 512


class Block:
    """One allocation, counted for as long as anything refers to it."""

    __slots__ = ("__weakref__", "_ledger", "size")

    def __init__(self, ledger: "Ledger", size: int) -> None:
        self._ledger = ledger
        self.size = 0
        self.resize(size)

    def resize(self, size: int) -> None:
        size = -(-size // GRANULE) * GRANULE
        ledger = self._ledger
        ledger.live += size - self.size
        ledger.peak = max(ledger.peak, ledger.live)
        self.size = size

    def __del__(self) -> None:
        self._ledger.live -= self.size


class Ledger:
    def __init__(self) -> None:
        self.live = 0
        self.peak = 0
        self._by_storage: dict[int, Block] = {}

    def track(self, tensor: Tensor) -> None:
        """Follow a real tensor's storage until it is freed."""
        if tensor.device.type != "cpu":
            return
        storage = tensor.untyped_storage()
        if id(storage) not in self._by_storage:
            self._by_storage[id(storage)] = Block(self, 0)
            weakref.finalize(storage, self._by_storage.pop, id(storage)).atexit = False
        self._by_storage[id(storage)].resize(storage.nbytes())


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
