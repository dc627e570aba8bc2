"""`lowres estimate`: the peak of a plain transformers + peft step with AdamW, the yardstick for the tracer."""

from dataclasses import dataclass
from typing import Any

import torch

from lowres.config.gpus import Gpu
from lowres.config.settings import Dtype, Settings
from lowres.config.stage import LoraSpec
from lowres.device.precision import TORCH_DTYPES
from lowres.engines.spec import engine_share
from lowres.errors import LowresError
from lowres.models.checkpointing import checkpoint_layers
from lowres.models.llm import mark_quantizable
from lowres.models.lora import add_lora, usual_targets, with_targets
from lowres.models.stock import StockModel
from lowres.plan.trace.fake_tensor import UntraceableError
from lowres.plan.trace.meta_model import MetaModel


@dataclass(frozen=True)
class Estimate:
    peak_bytes: int
    parts: dict[str, int]  # at the peak
    trainable: int
    total: int


def estimate_step(
    name: str, length: int, settings: Settings, autocast: Dtype, lora: LoraSpec | None, gpu: Gpu
) -> Estimate:
    """`settings.dtype` is that of the weights. The loop keeps the model's output until its backward pass ends."""
    stock = StockModel(name)
    with torch.device("meta"):
        model = stock.meta_model(TORCH_DTYPES[settings.dtype])
        mark_quantizable(model)
        if lora:
            adapters = add_lora(model, with_targets(lora, usual_targets(stock.config.model_type)))
            for parameter in adapters if not settings.zero_stage else ():
                parameter.data = parameter.data.float()  # as get_peft_model() leaves them
    checkpoint_layers(model, settings.gradient_checkpointing)
    trainable_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)

    # Gradients pile up layer by layer here, which a folded model would not show.
    meta_model = MetaModel(model, fold=False, stock=True)
    try:
        activations = meta_model.trace(
            lambda: stock.blank_batch(settings.micro_batch_size, length, TORCH_DTYPES[settings.dtype]),
            _forward,
            settings,
            gpu,
            autocast_to=autocast,
            gradients="buffered" if settings.zero_stage else "kept",
        ).peak_bytes
    except UntraceableError as error:
        raise LowresError(f"the step of {name} cannot be traced ({error})", fix="measure it on a GPU") from error

    inventory = meta_model.inventories[settings.quantization]
    parts: dict[str, float]
    if settings.zero_stage:
        share = engine_share(settings, inventory)
        parts = {"weights": share.weights, "optimizer": share.optimizer, "gradients": share.gradients}
        in_pass, in_step = {"buffers": share.buffers, "activations": float(activations)}, {"buffers": share.stepping}
    else:
        parts = {
            "weights": inventory.frozen_bytes + inventory.unshardable_bytes + trainable_bytes,
            "optimizer": 2 * trainable_bytes,
        }
        buckets = trainable_bytes if settings.world_size > 1 else 0  # DDP's copy of the gradients
        in_pass = {"buffers": buckets, "activations and gradients": activations}
        # On CUDA, AdamW works on all the tensors at once, with one temporary for each.
        in_step = {"buffers": buckets + trainable_bytes, "gradients": trainable_bytes}
    parts |= max(in_pass, in_step, key=lambda extra: sum(extra.values()))
    rounded = {name: round(size) for name, size in parts.items() if size}
    return Estimate(sum(rounded.values()), rounded, inventory.trainable, inventory.total)


def _forward(model: torch.nn.Module, batch: dict[str, Any]) -> Any:
    return model(**batch, use_cache=False)
