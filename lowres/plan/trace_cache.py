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
from lowres.device.precision import TORCH_DTYPES
from lowres.engines.spec import ModelSize
from lowres.plan.trace.measuring import Measurer
from lowres.plan.trace.meta_model import MetaModel, Trace
from lowres.tasks.protocol import TaskProtocol

Pass = Literal["training", "evaluation", "generation"]


class Encoding(NamedTuple):
    """What filling the cache takes."""

    weight_bytes: int = 0
    pass_bytes: int = 0


class TraceCache:
    def __init__(self, task: TaskProtocol[Any]) -> None:
        self.task = task
        self.why_measured: str | None = None
        self._meta_models: dict[Any, MetaModel] = {}
        self._traces: dict[Any, Trace] = {}

    def choices(self, profile: Profile) -> list[Settings]:
        off = {name: Settings.model_fields[name].default for name in self.task.unsupported()}
        choices = (settings.changed(**off) for settings in profile.choices())
        return list(dict.fromkeys(it.changed(compile=False) if it.why_not_compiled else it for it in choices))

    def inventory(self, settings: Settings) -> ModelSize:
        return self._meta_model(settings.changed(gradient_checkpointing=1.0)).inventories[settings.quantization]

    def layers(self, settings: Settings) -> int:
        """How many can be checkpointed."""
        return self._meta_model(settings.changed(gradient_checkpointing=1.0)).checkpointed_layers

    def trace(self, kind: Pass, settings: Settings, gpu: Gpu | None, sizes: Sizes, count: int) -> Trace:
        if kind != "training":
            settings = settings.changed(gradient_checkpointing=1.0)  # no matter which, so one that is built anyway
        meta_model = self._meta_model(settings)
        kernels = _has_flash(gpu), settings.flash_attention, settings.quantization, settings.zero_stage == 3
        key = (meta_model, kernels, settings.shared_prefixes, kind, sizes, count)
        if key not in self._traces:
            self._traces[key] = self._traced_or_measured(kind, meta_model, settings, gpu, sizes, count)
        return self._traces[key]

    def _traced_or_measured(
        self, kind: Pass, meta_model: MetaModel, settings: Settings, gpu: Gpu | None, sizes: Sizes, count: int
    ) -> Trace:
        task = self.task

        def traced(forward: Callable[[nn.Module, Any], Any]) -> Trace:
            return meta_model.trace(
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
        if settings.dtype not in self._meta_models:
            self._meta_models[settings.dtype] = MetaModel(cache.build(torch.device("meta")))
        meta_model = self._meta_models[settings.dtype]
        key = (meta_model, _has_flash(gpu), sizes, count)
        if key not in self._traces:
            self._traces[key] = meta_model.trace(
                lambda: cache.dummy_inputs(sizes, count),
                cache.compute,
                Settings(device=settings.device),
                gpu,
                autocast_to=settings.dtype,
                gradients=None,
            )
        weights = meta_model.inventories["none"]
        return Encoding(weights.frozen_bytes + weights.unshardable_bytes, self._traces[key].peak_bytes)

    def _meta_model(self, settings: Settings) -> MetaModel:
        share = settings.gradient_checkpointing
        speedups = settings.selective_checkpointing and share < 1, settings.encoder_cache, settings.packing
        key = (settings.dtype, settings.tuning, settings.zero_stage > 0, share, speedups)
        if key not in self._meta_models:
            model = self.task.build(settings, torch.device("meta"))
            if settings.zero_stage:
                model.to(TORCH_DTYPES[settings.dtype])  # as the ZeRO engine does
            self._meta_models[key] = MetaModel(model, fold=self.task.traits.uniform_layers)
        return self._meta_models[key]


def _has_flash(gpu: Gpu | None) -> bool | None:
    return None if gpu is None else gpu.has_flash_attention
