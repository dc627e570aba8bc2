"""Measure a worker's memory, and hold it to LOWRES_MEMORY_CAP."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from lowres.config.sizes import format_bytes, memory_cap
from lowres.device.allocations import AllocationCounter, MemoryReading, tensors_in
from lowres.device.cuda import CudaMeter, is_gpu
from lowres.device.torch_internals import TorchDispatchMode


class CpuMeter(TorchDispatchMode):
    """The CPU's allocator keeps no count, so this one sees every operation's result."""

    def __init__(self, cap: int | None) -> None:
        super().__init__()
        self._cap = cap
        self._allocations = AllocationCounter()
        # What is alive before the model loads is not the run's. Freezing it keeps it out of each census.
        gc.collect()
        gc.freeze()

    def capacity(self) -> int | None:
        return self._cap

    def live(self) -> int | None:
        """None without a cap, since training is then not watched."""
        return self._allocations.live if self._cap else None

    def reserved(self) -> None:
        """The CPU has no allocator of torch's to hold memory back."""

    @contextmanager
    def watching(self) -> Iterator[MemoryReading]:
        self._take_census()
        self._allocations.peak = self._allocations.live
        reading = MemoryReading(before=self._allocations.live)
        with self:
            yield reading
        reading.peak = self._allocations.peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            self._allocations.track(tensor)
        if self._cap and self._allocations.live > self._cap:
            live, cap = format_bytes(self._allocations.live), format_bytes(self._cap)
            raise torch.OutOfMemoryError(f"{live} of tensors is over LOWRES_MEMORY_CAP, {cap}")
        return result

    def _take_census(self) -> None:
        gc.collect()
        for item in gc.get_objects():
            if issubclass(type(item), torch.Tensor):
                for tensor in tensors_in([item, item.grad if item.is_leaf else None]):
                    self._allocations.track(tensor)


Meter = CpuMeter | CudaMeter


def make_meter(device: torch.device, rank: int = 0) -> Meter:
    cap = memory_cap(rank)
    return CudaMeter(cap) if is_gpu(device) else CpuMeter(cap)


def watching_if_free(meter: Meter) -> AbstractContextManager[MemoryReading | None]:
    """Watching slows the CPU down, so there it is left off unless a cap needs it."""
    return meter.watching() if meter.capacity() else nullcontext()
