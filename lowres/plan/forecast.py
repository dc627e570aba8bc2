"""Traces of a task's passes under any settings, each made once."""

from typing import Any, Literal

import torch

from lowres.config.gpus import Gpu
from lowres.config.settings import Settings
from lowres.data.batching import Sizes
from lowres.engines.memory_share import Inventory
from lowres.engines.precision import TORCH_DTYPES
from lowres.plan.trace.kernels import FLASH_CAPABILITY
from lowres.plan.trace.skeleton import Skeleton, Trace
from lowres.tasks.protocol import Task

Pass = Literal["training", "evaluation", "generation"]


class Forecaster:
    def __init__(self, task: Task[Any]) -> None:
        self.task = task
        self._skeletons: dict[Any, Skeleton] = {}
        self._traces: dict[Any, Trace] = {}

    def inventory(self, settings: Settings) -> Inventory:
        return self._skeleton(settings.changed(gradient_checkpointing=1.0)).inventories[settings.quantization]

    def layers(self, settings: Settings) -> int:
        """How many can be checkpointed."""
        return self._skeleton(settings.changed(gradient_checkpointing=1.0)).checkpointed_layers

    def trace(self, kind: Pass, settings: Settings, gpu: Gpu | None, sizes: Sizes, count: int) -> Trace:
        if kind != "training":
            settings = settings.changed(gradient_checkpointing=1.0)  # no matter which, so one that is built anyway
        skeleton = self._skeleton(settings)
        kernels = gpu and gpu.compute_capability >= FLASH_CAPABILITY, settings.quantization, settings.zero_stage == 3
        key = (skeleton, kernels, kind, sizes, count)
        if key not in self._traces:
            self._traces[key] = skeleton.trace(
                lambda: self.task.dummy_batch(sizes, count),
                {"training": self.task.loss, "evaluation": self.task.metrics, "generation": self.task.predict}[kind],
                settings,
                gpu,
                autocast_to="fp32" if settings.zero_stage else settings.dtype,
                gradients="buffered" if kind == "training" else None,
            )
        return self._traces[key]

    def _skeleton(self, settings: Settings) -> Skeleton:
        key = (settings.dtype, settings.tuning, settings.zero_stage > 0, settings.gradient_checkpointing)
        if key not in self._skeletons:
            model = self.task.build(settings, torch.device("meta"))
            if settings.zero_stage:
                model.to(TORCH_DTYPES[settings.dtype])  # as the ZeRO engine does
            self._skeletons[key] = Skeleton(model)
        return self._skeletons[key]
