"""Traces of a task's passes under any settings, each made once."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from lowres.config.gpus import Gpu
from lowres.config.profile import Profile
from lowres.config.settings import Settings
from lowres.data.batching import Sizes
from lowres.engines.memory_share import Inventory
from lowres.engines.precision import TORCH_DTYPES
from lowres.plan.trace.measuring import Measurer
from lowres.plan.trace.skeleton import Skeleton, Trace
from lowres.tasks.protocol import TaskProtocol

Pass = Literal["training", "evaluation", "generation"]


class Encoding(NamedTuple):
    """What filling the cache takes."""

    weight_bytes: int = 0
    pass_bytes: int = 0


class Forecaster:
    def __init__(self, task: TaskProtocol[Any]) -> None:
        self.task = task
        self.why_measured: str | None = None
        self._skeletons: dict[Any, Skeleton] = {}
        self._traces: dict[Any, Trace] = {}

    def choices(self, profile: Profile) -> list[Settings]:
        off = {name: Settings.model_fields[name].default for name in self.task.unsupported()}
        choices = (settings.changed(**off) for settings in profile.choices())
        return list(dict.fromkeys(it.changed(compile=False) if it.why_not_compiled else it for it in choices))

    def inventory(self, settings: Settings) -> Inventory:
        return self._skeleton(settings.changed(gradient_checkpointing=1.0)).inventories[settings.quantization]

    def layers(self, settings: Settings) -> int:
        """How many can be checkpointed."""
        return self._skeleton(settings.changed(gradient_checkpointing=1.0)).checkpointed_layers

    def trace(self, kind: Pass, settings: Settings, gpu: Gpu | None, sizes: Sizes, count: int) -> Trace:
        if kind != "training":
            settings = settings.changed(gradient_checkpointing=1.0)  # no matter which, so one that is built anyway
        skeleton = self._skeleton(settings)
        kernels = _has_flash(gpu), settings.flash_attention, settings.quantization, settings.zero_stage == 3
        key = (skeleton, kernels, settings.shared_prefixes, kind, sizes, count)
        if key not in self._traces:
            self._traces[key] = self._traced_or_measured(kind, skeleton, settings, gpu, sizes, count)
        return self._traces[key]

    def _traced_or_measured(
        self, kind: Pass, skeleton: Skeleton, settings: Settings, gpu: Gpu | None, sizes: Sizes, count: int
    ) -> Trace:
        task = self.task

        def traced(forward: Callable[[nn.Module, Any], Any]) -> Trace:
            return skeleton.trace(
                lambda: task.dummy_batch(sizes, count, settings),
                forward,
                settings,
                gpu,
                autocast_to="fp32" if settings.zero_stage else settings.dtype,
                gradients="buffered" if kind == "training" else None,
            )

        forward = {"training": task.loss, "evaluation": task.metrics, "generation": task.predict}[kind]
        if not task.traits.measurable:
            return traced(forward)
        # Metrics often decode the model's output, which takes little memory, and cannot be traced.
        for attempt in () if self.why_measured else dict.fromkeys([forward, task.loss]):
            try:
                return traced(attempt)
            except Exception as error:  # a real fault comes again when the step is run
                reason = (str(error).splitlines() or [type(error).__name__])[0].partition(". ")[0]
        self.why_measured = self.why_measured or reason
        return self._measurer.trace(settings.gradient_checkpointing, sizes, count, training=kind == "training")

    @cached_property
    def _measurer(self) -> Measurer:
        return Measurer(self.task)

    def encoding(self, settings: Settings, gpu: Gpu | None, sizes: Sizes, count: int = 1) -> Encoding:
        if (cache := self.task.cache(settings)) is None:
            return Encoding()
        if settings.dtype not in self._skeletons:
            self._skeletons[settings.dtype] = Skeleton(cache.build(torch.device("meta")))
        skeleton = self._skeletons[settings.dtype]
        key = (skeleton, _has_flash(gpu), sizes, count)
        if key not in self._traces:
            self._traces[key] = skeleton.trace(
                lambda: cache.dummy_inputs(sizes, count),
                cache.compute,
                Settings(device=settings.device),
                gpu,
                autocast_to=settings.dtype,
                gradients=None,
            )
        weights = skeleton.inventories["none"]
        return Encoding(weights.frozen_bytes + weights.unshardable_bytes, self._traces[key].peak_bytes)

    def _skeleton(self, settings: Settings) -> Skeleton:
        share = settings.gradient_checkpointing
        speedups = settings.selective_checkpointing and share < 1, settings.encoder_cache, settings.packing
        key = (settings.dtype, settings.tuning, settings.zero_stage > 0, share, speedups)
        if key not in self._skeletons:
            model = self.task.build(settings, torch.device("meta"))
            if settings.zero_stage:
                model.to(TORCH_DTYPES[settings.dtype])  # as the ZeRO engine does
            self._skeletons[key] = Skeleton(model, fold=self.task.traits.uniform_layers)
        return self._skeletons[key]


def _has_flash(gpu: Gpu | None) -> bool | None:
    return None if gpu is None else gpu.has_flash_attention
