"""The memory that each engine keeps beside a pass's activations, which a trace cannot see."""

import math
from dataclasses import dataclass, replace

from lowres.config.settings import Settings
from lowres.engines.zero.config import Buckets

FP32 = 4
# Bytes of state for a trainable element. The 8-bit optimizers add two fp32 scales to each block of 256.
_STATE = {"sgd": 0.0, "adamw": 8.0, "adamw_8bit": 2 + 8 / 256, "paged_adamw_8bit": 2 + 8 / 256}


@dataclass(frozen=True)
class ModelSize:
    """A model's tensors. Counts are in elements."""

    total: int
    trainable: int
    largest: int
    largest_trainable: int
    frozen_bytes: int  # as stored: in half precision, or quantized
    unshardable_bytes: int  # buffers and quantization scales
    persistent_bytes: int  # tensors so small that ZeRO-3 keeps them gathered
    largest_gather_bytes: int  # the most that ZeRO-3 must gather at once
    largest_layer_bytes: int  # of those that are checkpointed
    loaded_whole_bytes: int  # what is on the device before ZeRO-3 shards it
    staging_bytes: int  # the largest layer, on its way to being quantized
    quantized_layers: int


@dataclass(frozen=True)
class EngineMemory:
    """Bytes on one device, but for `host`."""

    weights: float
    gradients: float
    optimizer: float  # the state that appears at the first step
    buffers: float  # buckets and gathered weights, during a pass
    stepping: float  # on top of weights, gradients and optimizer, while gradients are reduced and applied
    saving: float  # likewise, while the weights are written
    loading: float  # everything, while the model loads
    host: float = 0  # offloaded, for each rank

    @property
    def resident(self) -> float:
        return self.weights + self.gradients + self.optimizer


def engine_share(settings: Settings, model: ModelSize) -> EngineMemory:
    if not settings.zero_stage:
        return _replicated(settings, model)
    share = _zero3(settings, model) if settings.zero_stage == 3 else _zero12(settings, model)
    if settings.device == "cpu":
        # Offload moves nothing out of the memory that is being planned.
        state = _STATE[settings.optimizer] * model.trainable / settings.world_size if share.host else 0
        return replace(share, weights=share.weights + share.host - state, optimizer=share.optimizer + state, host=0)
    return share


def _replicated(settings: Settings, model: ModelSize) -> EngineMemory:
    weights = model.frozen_bytes + model.unshardable_bytes + FP32 * model.trainable
    return EngineMemory(
        weights=weights,
        gradients=FP32 * model.trainable,
        optimizer=_STATE[settings.optimizer] * model.trainable,
        buffers=0,
        stepping=0,  # the optimizers are fused, and work in place
        saving=0,
        loading=weights + model.staging_bytes,
    )


def _zero12(settings: Settings, model: ModelSize) -> EngineMemory:
    width, ranks = settings.dtype_bytes, settings.world_size
    own = math.ceil(model.trainable / ranks)
    bucket = Buckets.of(model.trainable, model.total).reduce
    weights = model.frozen_bytes + model.unshardable_bytes + width * model.trainable
    state = _STATE[settings.optimizer] * own
    # A rank keeps the whole gradient of each tensor that reaches into its part.
    touched = min(model.trainable, own + model.largest_trainable) if ranks > 1 else own
    # Flattening makes a second copy of the trainable weights.
    loading = weights + max(model.staging_bytes, width * model.trainable)
    saving = FP32 * model.largest_trainable
    offloaded = settings.offload != "none"
    # A full bucket is copied to be reduced; then the rank's part of it is set aside.
    aside = 0 if offloaded else touched
    several = model.trainable > bucket
    reducing = width * (2 * bucket + aside if several else bucket + max(bucket, aside))
    if settings.zero_stage == 1:
        # All the gradients are kept, and reduced after the last pass, when its activations are gone.
        gradients, in_pass = FP32 * model.trainable, width * bucket
        if width == FP32:
            reducing -= FP32 * bucket  # they move into the bucket; in half precision they have a buffer of their own
    else:
        # One bucket that holds all the gradients fills only when the activations are gone.
        gradients, in_pass = FP32 * aside, reducing if several else width * bucket
    if offloaded:
        # fp32 weights and gradients, the running sum of the gradients, and the weights on their way back.
        host = (2 * FP32 + width) * own + FP32 * touched + state
        return EngineMemory(weights, gradients, 0, in_pass, reducing, saving, loading, host)
    return EngineMemory(weights + FP32 * own, gradients, state, in_pass, max(FP32 * own, reducing), saving, loading)


def _zero3(settings: Settings, model: ModelSize) -> EngineMemory:
    width, ranks = settings.dtype_bytes, settings.world_size
    own = math.ceil(model.trainable / ranks)
    buckets = Buckets.of(model.trainable, model.total)
    shards = model.frozen_bytes / ranks + width * own
    # A recomputed layer stays gathered, whole, until its backward pass ends.
    recomputed = model.largest_layer_bytes if settings.gradient_checkpointing else 0
    gathered = max(model.largest_gather_bytes, recomputed)
    unsharded = model.unshardable_bytes + model.persistent_bytes
    # A full bucket is copied to be reduced, and copied again on the CPU, where gloo has no reduce-scatter.
    reducing = width * max(buckets.reduce, model.largest_trainable) * (2 if settings.device == "cpu" else 1)
    # One that holds all the gradients fills only when the activations are gone.
    in_pass = reducing if model.trainable > buckets.reduce else 0
    share = EngineMemory(
        weights=shards + unsharded + FP32 * own,
        gradients=FP32 * own,
        optimizer=_STATE[settings.optimizer] * own,
        buffers=width * buckets.reduce + gathered + in_pass,
        stepping=max(FP32 * own, width * buckets.reduce + reducing + gathered),
        saving=2 * FP32 * model.largest_trainable,
        loading=shards + model.loaded_whole_bytes + max(model.staging_bytes, 2 * width * model.largest),
    )
    if settings.offload == "none":
        return share
    moved = shards if settings.offload == "parameters" else 0
    return replace(
        share,
        weights=shards - moved + unsharded,
        gradients=0,
        optimizer=0,
        stepping=width * buckets.reduce + reducing + gathered,
        loading=share.loading - moved,
        host=moved + 3 * FP32 * own + share.optimizer,
    )
