"""Measure a pass that cannot be traced: run one and two examples on the CPU with real weights, and extrapolate."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lowres.config.settings import Settings
from lowres.data.batching import Sizes
from lowres.data.index import Index
from lowres.device.allocations import MemoryReading
from lowres.device.meters import CpuMeter
from lowres.engines.replicated.engine import share_gradient_buffer
from lowres.plan.trace.fake_tensor import UntraceableError
from lowres.plan.trace.meta_model import Trace
from lowres.plan.trace.work import Work
from lowres.tasks.protocol import Cache, TaskProtocol, positions_with_sizes

_OPERATIONS_IN_A_MODULE = 5


class Measurer:
    """Measures the memory of real passes. They run in fp32, which overestimates the memory of half precision."""

    def __init__(self, task: TaskProtocol[Any], indexes: Sequence[Index]) -> None:
        self._task, self._indexes = task, indexes
        self._models: dict[float, nn.Module] = {}
        self._encoders = cache(lambda store: store.build(torch.device("cpu")))
        self._steps, self._encodings = cache(self._measure), cache(self._measure_encoding)
        self._meter = CpuMeter(psutil.virtual_memory().available // 2)

    def trace(self, fraction: float, sizes: Sizes, count: int, *, training: bool) -> Trace:
        """Estimate a pass over `count` examples, with this `fraction` of the layers checkpointed."""
        return _extrapolated(partial(self._steps, fraction, sizes, training), count)

    def encoding(self, store: Cache, sizes: Sizes, count: int) -> Trace:
        """Estimate the pass that fills the cache with `count` entries."""
        return _extrapolated(partial(self._encodings, store, sizes), count)

    def _batch(self, sizes: Sizes, count: int, settings: Settings) -> Any:
        """Make a batch, of real examples if the data has any of these sizes: this step's memory depends on values."""
        for index in self._indexes:
            if len(positions := positions_with_sizes(self._task, index, sizes)):
                return self._task.collate(index.take(np.resize(positions, count)), settings)
        return self._task.dummy_batch(sizes, count, settings)

    def _measure(self, fraction: float, sizes: Sizes, training: bool, count: int) -> Trace:
        task, settings = self._task, Settings(device="cpu", gradient_checkpointing=fraction)
        if fraction not in self._models:
            self._models[fraction] = task.build(settings, torch.device("cpu"))
            share_gradient_buffer([it for it in self._models[fraction].parameters() if it.requires_grad])
        model, flops = self._models[fraction].train(training), FlopCounterMode(display=False)
        collated = self._batch(sizes, count, settings)  # this may run a front end, which is no part of the step
        with self._watching() as reading, nullcontext() if training else torch.no_grad():
            batch = collated.to(torch.device("cpu"))
            if training:
                with flops:
                    loss = task.loss(model, batch)
                loss.backward()
            else:
                with flops:
                    task.metrics(model, batch)
        peak, work = reading.peak - reading.before, _work(model, flops)
        # As if every weight trained, which can only overestimate the time.
        return Trace(peak, Work(), work, 2 * work.flops) if training else Trace(peak, work, Work(), 0)

    def _measure_encoding(self, store: Cache, sizes: Sizes, count: int) -> Trace:
        module, flops = self._encoders(store), FlopCounterMode(display=False)
        with self._watching() as reading, torch.no_grad(), flops:
            store.compute(module, store.dummy_inputs(sizes, count))
        return Trace(reading.peak - reading.before, _work(module, flops), Work(), 0)

    @contextmanager
    def _watching(self) -> Iterator[MemoryReading]:
        try:
            with self._meter.watching() as reading:
                yield reading
        except torch.OutOfMemoryError as error:
            raise UntraceableError("and this host has too little memory to measure it") from error


def _work(model: nn.Module, flops: FlopCounterMode) -> Work:
    return Work(_OPERATIONS_IN_A_MODULE * len(list(model.modules())), flops.get_total_flops())


def _extrapolated(measure: Callable[[int], Trace], count: int) -> Trace:
    one, last = measure(1), measure(min(count, 2))
    # A temporary as large as a weight may hide the second example's memory. The probe will detect that.
    return replace(one, peak_bytes=one.peak_bytes + max(1, last.peak_bytes - one.peak_bytes) * (count - 1))
