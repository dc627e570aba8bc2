"""Measure a worker's memory, and limit it to LOWRES_MEMORY_CAP."""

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
    """Measures CPU tensor memory by tracking every operation's result, since the CPU's allocator keeps no count."""

    def __init__(self, cap: int | None) -> None:
        super().__init__()
        self._cap = cap
        self._allocations = AllocationCounter()
        # Objects from before the model loads are not the run's. Freezing them hides them from `_track_live_tensors`.
        gc.collect()
        gc.freeze()

    def capacity(self) -> int | None:
        return self._cap

    def live(self) -> int | None:
        """Return the bytes in live tensors, or None without a cap, since training is then not measured."""
        return self._allocations.live if self._cap else None

    def reserved(self) -> None:
        """Return None: on the CPU, torch has no caching allocator that reserves memory."""

    @contextmanager
    def watching(self) -> Iterator[MemoryReading]:
        self._track_live_tensors()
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

    def _track_live_tensors(self) -> None:
        gc.collect()
        for item in gc.get_objects():
            if issubclass(type(item), torch.Tensor):
                for tensor in tensors_in([item, item.grad if item.is_leaf else None]):
                    self._allocations.track(tensor)


Meter = CpuMeter | CudaMeter


def make_meter(device: torch.device, rank: int = 0) -> Meter:
    cap = memory_cap(rank)
    return CudaMeter(cap) if is_gpu(device) else CpuMeter(cap)


def measure_if_cheap(meter: Meter) -> AbstractContextManager[MemoryReading | None]:
    """Measure memory on a GPU, or on a CPU with a cap. Otherwise do nothing, since measuring slows the CPU down."""
    return meter.watching() if meter.capacity() else nullcontext()
