"""Trace a task's passes under any settings, and keep each trace for reuse.

A cache key is the settings themselves, and the work is done from the key alone. So a new setting is part of every key,
and can never be given a stale trace. To share traces between its values, list it below.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from lowres.config.gpus import FLASH_CAPABILITY, Gpu
from lowres.config.profile import Profile
from lowres.config.settings import Dtype, Settings
from lowres.data.batching import Sizes
from lowres.data.index import Index
from lowres.device.precision import TORCH_DTYPES
from lowres.engines.registry import engine_spec
from lowres.engines.spec import ModelSize
from lowres.plan.trace.measuring import Measurer
from lowres.plan.trace.meta_model import MetaModel, Trace
from lowres.tasks.protocol import Cache, TaskProtocol

Pass = Literal["training", "evaluation", "generation"]
# The settings that do not affect a traced pass, and those that do not affect the model on the meta device.
# A streamed layer runs the same operations as any other. Its buffers are counted with the weights.
_NOT_IN_A_PASS = (
    "world_size", "nodes", "offload", "optimizer", "micro_batch_size", "background_loading", "layer_streaming",
)  # fmt: skip
_NOT_IN_THE_MODEL = (*_NOT_IN_A_PASS, "quantization", "flash_attention", "shared_prefixes")


class Encoding(NamedTuple):
    """The memory that filling the encoder cache takes."""

    weight_bytes: int = 0
    pass_bytes: int = 0


class TraceCache:
    def __init__(self, task: TaskProtocol[Any], indexes: Sequence[Index] = ()) -> None:
        """Trace `task` on demand. If it cannot be traced, it is measured on examples from `indexes`."""
        self.task, self._indexes = task, indexes
        self.why_measured: str | None = None
        self.why_encoding_measured: str | None = None
        self._meta_models, self._traces = cache(self._new_meta_model), cache(self._new_trace)
        self._encoders, self._encodings = cache(self._new_encoder), cache(self._new_encoding)

    def choices(self, profile: Profile) -> list[Settings]:
        """The profile's choices, with the settings that the task does not support turned off."""
        choices = (settings.reset(*self.task.options.unsupported) for settings in profile.choices())
        return list(dict.fromkeys(it.changed(compile=False) if it.why_not_compiled else it for it in choices))

    def model_size(self, settings: Settings) -> ModelSize:
        return self._meta_model(settings.changed(gradient_checkpointing=1.0)).sizes[settings.quantization]

    def layers(self, settings: Settings) -> int:
        """The number of layers that can be checkpointed."""
        return self._meta_model(settings.changed(gradient_checkpointing=1.0)).checkpointed_layers

    def trace(self, kind: Pass, settings: Settings, gpu: Gpu | None, sizes: Sizes, count: int) -> Trace:
        if kind != "training":  # checkpointing has no effect, so use the model that is built anyway
            settings = settings.changed(gradient_checkpointing=1.0)
        return self._traces(kind, _key(settings, _NOT_IN_A_PASS), _gpu_key(gpu), sizes, count)

    def encoding(self, settings: Settings, gpu: Gpu | None, sizes: Sizes, count: int = 1) -> Encoding:
        if not self.task.options.cache(settings):
            return Encoding()
        weights, trace = self.encoder_size(settings), self.encoder_trace(settings, gpu, sizes, count)
        return Encoding(weights.frozen_bytes + weights.unshardable_bytes, trace.peak_bytes)

    def encoder_size(self, settings: Settings) -> ModelSize:
        return self._encoders(self.task.options.cache(settings)).sizes["none"]

    def encoder_trace(self, settings: Settings, gpu: Gpu | None, sizes: Sizes, count: int = 1) -> Trace:
        """Trace the pass that fills the cache. The settings must have one."""
        return self._encodings(self.task.options.cache(settings), settings.dtype, _gpu_key(gpu), sizes, count)

    def _meta_model(self, settings: Settings) -> MetaModel:
        return self._meta_models(_key(settings, _NOT_IN_THE_MODEL))

    def _new_meta_model(self, settings: Settings) -> MetaModel:
        model = self.task.build(settings, torch.device("meta"))
        if engine_spec(settings).casts_model:
            model.to(TORCH_DTYPES[settings.dtype])
        return MetaModel(model, fold=self.task.options.uniform_layers)

    def _new_trace(self, kind: Pass, settings: Settings, gpu: Gpu | None, sizes: Sizes, count: int) -> Trace:
        task, meta_model, predictor = self.task, self._meta_model(settings), self.task.options.predictor

        def traced(forward: Callable[[nn.Module, Any], Any]) -> Trace:
            return meta_model.trace(
                lambda: task.dummy_batch(sizes, count, settings),
                forward,
                settings,
                gpu,
                autocast_to="fp32" if engine_spec(settings).casts_model else settings.dtype,
                gradients="buffered" if kind == "training" else None,
            )

        if kind == "generation":
            assert predictor
            return traced(predictor.largest_pass)
        forward = task.loss if kind == "training" else task.metrics
        if not task.options.measurable:
            return traced(forward)
        # Metrics often decode the model's output, which cannot be traced and takes little memory. So try the loss too.
        for attempt in () if self.why_measured else dict.fromkeys([forward, task.loss]):
            try:
                return traced(attempt)
            except Exception as error:  # a real fault is raised again when the step is measured
                reason = _reason(error)
        self.why_measured = self.why_measured or reason
        return self._measurer.trace(settings.gradient_checkpointing, sizes, count, training=kind == "training")

    @cached_property
    def _measurer(self) -> Measurer:
        return Measurer(self.task, self._indexes)

    def _new_encoder(self, store: Cache) -> MetaModel:
        return MetaModel(store.build(torch.device("meta")), fold=self.task.options.uniform_layers)

    def _new_encoding(self, store: Cache, dtype: Dtype, gpu: Gpu | None, sizes: Sizes, count: int) -> Trace:
        encoder, plain = self._encoders(store), Settings(device="cpu")
        if not self.why_encoding_measured:
            try:
                inputs = partial(store.dummy_inputs, sizes, count)
                return encoder.trace(inputs, store.compute, plain, gpu, autocast_to=dtype, gradients=None)
            except Exception as error:  # a real fault is raised again when the pass is measured
                if not self.task.options.measurable:
                    raise
                self.why_encoding_measured = _reason(error)
        return self._measurer.encoding(store, sizes, count)


def _reason(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0].partition(". ")[0]


def _key(settings: Settings, ignored: Sequence[str]) -> Settings:
    # If every layer is fully checkpointed, no layer is left for selective checkpointing.
    return settings.reset(*ignored, *["selective_checkpointing"] * (settings.gradient_checkpointing == 1))


def _gpu_key(gpu: Gpu | None) -> Gpu | None:
    """Return one placeholder for all the GPUs that have the same kernels, so that they share traces."""
    return gpu and Gpu("", 0, FLASH_CAPABILITY * gpu.has_flash_attention)
