"""Traces of a task's passes under any settings, each made once."""

from typing import Any, Literal, NamedTuple

import torch

from lowres.config.gpus import Gpu
from lowres.config.profile import Profile
from lowres.config.settings import Settings
from lowres.data.batching import Sizes
from lowres.engines.memory_share import Inventory
from lowres.engines.precision import TORCH_DTYPES
from lowres.plan.trace.kernels import FLASH_CAPABILITY
from lowres.plan.trace.skeleton import Skeleton, Trace
from lowres.tasks.protocol import Task

Pass = Literal["training", "evaluation", "generation"]


class Encoding(NamedTuple):
    """What filling the cache takes."""

    weight_bytes: int = 0
    pass_bytes: int = 0


class Forecaster:
    def __init__(self, task: Task[Any]) -> None:
        self.task = task
        self._skeletons: dict[Any, Skeleton] = {}
        self._traces: dict[Any, Trace] = {}

    def choices(self, profile: Profile) -> list[Settings]:
        return [settings.changed(**dict.fromkeys(self.task.unsupported(), False)) for settings in profile.choices()]

    def inventory(self, settings: Settings) -> Inventory:
        return self._skeleton(settings.changed(gradient_checkpointing=1.0)).inventories[settings.quantization]

    def layers(self, settings: Settings) -> int:
        """How many can be checkpointed."""
        return self._skeleton(settings.changed(gradient_checkpointing=1.0)).checkpointed_layers

    def trace(self, kind: Pass, settings: Settings, gpu: Gpu | None, sizes: Sizes, count: int) -> Trace:
        if kind != "training":
            settings = settings.changed(gradient_checkpointing=1.0)  # no matter which, so one that is built anyway
        skeleton = self._skeleton(settings)
        kernels = _has_flash(gpu), settings.quantization, settings.zero_stage == 3
        key = (skeleton, kernels, settings.shared_prefixes, kind, sizes, count)
        if key not in self._traces:
            self._traces[key] = skeleton.trace(
                lambda: self.task.dummy_batch(sizes, count, settings),
                {"training": self.task.loss, "evaluation": self.task.metrics, "generation": self.task.predict}[kind],
                settings,
                gpu,
                autocast_to="fp32" if settings.zero_stage else settings.dtype,
                gradients="buffered" if kind == "training" else None,
            )
        return self._traces[key]

    def encoding(self, settings: Settings, gpu: Gpu | None, sizes: Sizes) -> Encoding:
        if (cache := self.task.cache(settings)) is None:
            return Encoding()
        if settings.dtype not in self._skeletons:
            self._skeletons[settings.dtype] = Skeleton(cache.build(torch.device("meta")))
        skeleton = self._skeletons[settings.dtype]
        key = (skeleton, _has_flash(gpu), sizes)
        if key not in self._traces:
            self._traces[key] = skeleton.trace(
                lambda: cache.dummy_inputs(sizes),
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
            self._skeletons[key] = Skeleton(model)
        return self._skeletons[key]


def _has_flash(gpu: Gpu | None) -> bool | None:
    return None if gpu is None else gpu.compute_capability >= FLASH_CAPABILITY
