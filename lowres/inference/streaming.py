"""Decide how many layers of a trained model must be streamed for it to answer on one device."""

from collections.abc import Callable

import torch
from torch import nn

from lowres.config.gpus import Gpu
from lowres.config.settings import Settings, conflict
from lowres.config.sizes import format_bytes, memory_cap
from lowres.data.audio import SAMPLE_RATE
from lowres.engines.registry import engine_spec
from lowres.models.builders import Builder, builder_of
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
    limits = [size for size in (gpu and (gpu.free_bytes or gpu.memory_bytes), memory_cap()) if size]
    if not limits or conflict(settings.changed(layer_streaming=1.0), gpu):
        return settings
    builder, room = builder_of(record), Hardware(gpu, 1, min(limits)).tensor_bytes
    with torch.random.fork_rng(devices=[]):
        meta_model = MetaModel(builder.build(settings, (), 0, torch.device("meta")))

    def weights(share: float) -> float:
        return (
            engine_spec(settings.changed(layer_streaming=share)).memory(meta_model.sizes[settings.quantization]).loading
        )

    room -= _pass_bytes(builder, meta_model, record, settings, gpu)
    share = next((share for share in _SHARES if weights(share) <= room), min(_SHARES, key=weights))
    if share:
        note(
            f"the model does not fit whole in {format_bytes(min(limits))}, so {share:.0%} of its layers are "
            "streamed from the host for each token, which is slow"
        )
    return settings.changed(layer_streaming=share)


def _pass_bytes(
    builder: Builder, meta_model: MetaModel, record: ModelRecord, settings: Settings, gpu: Gpu | None
) -> int:
    samples = min(builder.encoder.max_samples or _SAMPLES, _SAMPLES)

    def forward(model: nn.Module, _: None) -> object:
        return builder.largest_answer_pass(model, samples, min(record.max_tokens, _TOKENS), settings)

    try:
        trace = meta_model.trace(lambda: None, forward, settings, gpu, autocast_to=settings.dtype, gradients=None)
        return trace.peak_bytes
    except UntraceableError:
        return 0
