"""Decide how many layers of a trained model must be streamed for it to answer on one device."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from lowres.config.gpus import Gpu
from lowres.config.settings import Settings, conflict
from lowres.config.sizes import format_bytes, memory_cap
from lowres.data.audio import SAMPLE_RATE
from lowres.engines.registry import engine_spec
from lowres.models.builders import AnyBuilder, builder_of
from lowres.plan.hardware import Hardware
from lowres.plan.trace.fake_tensor import UntraceableError
from lowres.plan.trace.meta_model import MetaModel
from lowres.run.folder import ModelRecord

# Room is kept for a clip and an answer of up to these lengths.
_SAMPLES = 30 * SAMPLE_RATE
_TOKENS = 4096
_SHARES = [count / 100 for count in range(101)]


def streaming_to_fit(record: ModelRecord, settings: Settings, gpu: Gpu | None, note: Callable[[str], None]) -> Settings:
    """Return the settings with as few streamed layers as fit the GPU's free memory, and LOWRES_MEMORY_CAP."""
    limit = _limit(gpu)
    if not limit or conflict(settings.changed(layer_streaming=1.0), gpu):
        return settings
    builder, room = builder_of(record), Hardware(gpu, 1, limit).tensor_bytes
    meta_model = _meta_model(builder, settings)

    def weights(share: float) -> float:
        return _weight_bytes(meta_model, settings.changed(layer_streaming=share))

    room -= _pass_bytes(builder, meta_model, record.max_tokens, settings, gpu)
    share = next((share for share in _SHARES if weights(share) <= room), min(_SHARES, key=weights))
    if share:
        note(
            f"the model does not fit whole in {format_bytes(limit)}, so {share:.0%} of its layers are "
            "streamed from the host for each token, which is slow"
        )
    return settings.changed(layer_streaming=share)


def fit_together(models: Sequence[tuple[AnyBuilder, Settings]], tokens: int, gpu: Gpu) -> bool:
    """Whether these models can all be on the GPU, and answer in turn."""
    weights, passes = 0.0, []
    for builder, settings in models:
        meta_model = _meta_model(builder, settings)
        weights += _weight_bytes(meta_model, settings)
        passes.append(_pass_bytes(builder, meta_model, tokens, settings, gpu))
    return weights + max(passes) <= Hardware(gpu, 1, _limit(gpu)).tensor_bytes


def _limit(gpu: Gpu | None) -> int:
    """Return the memory that may be used, or 0 if there is no limit."""
    return min((size for size in (gpu and (gpu.free_bytes or gpu.memory_bytes), memory_cap()) if size), default=0)


def _meta_model(builder: AnyBuilder, settings: Settings) -> MetaModel:
    with torch.random.fork_rng(devices=[]):
        return MetaModel(builder.build(settings, (), 0, torch.device("meta")))


def _weight_bytes(meta_model: MetaModel, settings: Settings) -> float:
    return engine_spec(settings).memory(meta_model.sizes[settings.quantization]).loading


def _pass_bytes(builder: AnyBuilder, meta_model: MetaModel, tokens: int, settings: Settings, gpu: Gpu | None) -> int:
    def forward(model: nn.Module, _: None) -> object:
        return builder.largest_answer_pass(model, _SAMPLES, min(tokens, _TOKENS), settings)

    try:
        trace = meta_model.trace(lambda: None, forward, settings, gpu, autocast_to=settings.dtype, gradients=None)
        return trace.peak_bytes
    except UntraceableError:
        return 0
