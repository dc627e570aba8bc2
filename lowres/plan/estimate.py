"""`lowres estimate`: the peak of a plain transformers + peft step with AdamW, the yardstick for the tracer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from lowres.config.gpus import Gpu
from lowres.config.settings import Dtype, Settings
from lowres.engines.registry import engine_spec
from lowres.errors import LowresError
from lowres.plan.trace.fake_tensor import UntraceableError
from lowres.plan.trace.meta_model import Gradients, MetaModel


@dataclass(frozen=True)
class Estimate:
    peak_bytes: int
    parts: dict[str, int]  # at the peak
    trainable: int
    total: int


def estimate_step(
    model: nn.Module, make_batch: Callable[[], Any], settings: Settings, autocast: Dtype, gpu: Gpu
) -> Estimate:
    """`model` is on the meta device. The plain loop keeps the model's output until the backward pass ends."""
    engine = engine_spec(settings)
    trainable_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)

    # Gradients pile up layer by layer here, which a folded model would not show.
    meta_model = MetaModel(model, fold=False, stock=True)
    gradients: Gradients = "buffered" if engine.library else "kept"
    try:
        trace = meta_model.trace(make_batch, _forward, settings, gpu, autocast_to=autocast, gradients=gradients)
    except UntraceableError as error:
        raise LowresError(f"this model's step cannot be traced ({error})", fix="measure it on a GPU") from error

    size, activations = meta_model.sizes[settings.quantization], trace.peak_bytes
    parts: dict[str, float]
    if engine.library:  # which holds the same under a plain loop as under lowres's
        share = engine.memory(size)
        parts = {"weights": share.weights, "optimizer": share.optimizer, "gradients": share.gradients}
        in_pass, in_step = {"buffers": share.buffers, "activations": float(activations)}, {"buffers": share.stepping}
    else:
        parts = {
            "weights": size.frozen_bytes + size.unshardable_bytes + trainable_bytes,
            "optimizer": 2 * trainable_bytes,
        }
        buckets = trainable_bytes if settings.world_size > 1 else 0  # DDP's copy of the gradients
        in_pass = {"buffers": buckets, "activations and gradients": activations}
        # On CUDA, AdamW works on all the tensors at once, with one temporary for each.
        in_step = {"buffers": buckets + trainable_bytes, "gradients": trainable_bytes}
    parts |= max(in_pass, in_step, key=lambda extra: sum(extra.values()))
    rounded = {name: round(count) for name, count in parts.items() if count}
    return Estimate(sum(rounded.values()), rounded, size.trainable, size.total)


def _forward(model: nn.Module, batch: dict[str, Any]) -> Any:
    return model(**batch, use_cache=False)
