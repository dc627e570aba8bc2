"""Build the contents of deepspeed.json, without importing DeepSpeed."""

from dataclasses import dataclass
from typing import Any

from lowres.config.settings import Settings
from lowres.engines.spec import INITIAL_SCALE_POWER, SCALE_GROWTH_STEPS

# The bucket limit, in elements. DeepSpeed's default, 5e8, takes gigabytes even for a few megabytes of LoRA.
MAX_BUCKET = 50_000_000
# Smaller parameters (norms, biases) stay whole on every rank under ZeRO-3.
PERSISTENT_ELEMENTS = 10_000


@dataclass(frozen=True)
class Buckets:
    """The size of a reduce bucket, and the size up to which ZeRO-3 keeps a parameter gathered, in elements."""

    reduce: int
    persistent: int

    @classmethod
    def of(cls, trainable: int, total: int) -> "Buckets":
        return cls(min(trainable, MAX_BUCKET), min(total // 1000, PERSISTENT_ELEMENTS))


def deepspeed_config(settings: Settings, trainable: int, total: int, max_grad_norm: float) -> dict[str, Any]:
    config: dict[str, Any] = {
        # The loop splits each step itself and marks its end, so DeepSpeed's batch arithmetic must do nothing.
        "train_micro_batch_size_per_gpu": settings.micro_batch_size,
        "gradient_accumulation_steps": 1,
        # If this were left out, DeepSpeed would clip at 1.0.
        "gradient_clipping": max_grad_norm,
        "bf16": {"enabled": settings.dtype == "bf16"},
        "fp16": {"enabled": settings.dtype == "fp16"},
        "zero_optimization": _zero_section(settings, Buckets.of(trainable, total)),
        "zero_allow_untested_optimizer": True,
        # Otherwise offload swaps the chosen optimizer for DeepSpeed's Adam, and needs a compiler.
        "zero_force_ds_cpu_optimizer": False,
    }
    if settings.dtype != "fp32":
        # A sum over many micro-batches would lose its small terms in half precision.
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if settings.dtype == "fp16":
        config["fp16"] |= {
            "initial_scale_power": INITIAL_SCALE_POWER,
            "loss_scale_window": SCALE_GROWTH_STEPS,
            "hysteresis": 1,
        }
    return config


def _zero_section(settings: Settings, buckets: Buckets) -> dict[str, Any]:
    section: dict[str, Any] = {"stage": settings.zero_stage, "reduce_bucket_size": buckets.reduce}
    if settings.zero_stage == 3:
        section |= {
            # A gathered weight is freed after use. Keeping the last layers for the backward pass would raise the peak.
            "stage3_max_reuse_distance": 0,
            # Gathering several weights at once goes through a flat copy, which doubles their memory.
            "stage3_allgather_sequential": True,
            # DeepSpeed does not prefetch when it gathers that way, whatever this says.
            "stage3_prefetch_bucket_size": 0,
            "stage3_param_persistence_threshold": buckets.persistent,
        }
    else:
        section["allgather_bucket_size"] = buckets.reduce + buckets.reduce % 2  # DeepSpeed refuses an odd size
    host = {"device": "cpu", "pin_memory": settings.device == "cuda"}
    if settings.offload != "none":
        section["offload_optimizer"] = host
    if settings.offload == "parameters":
        section["offload_param"] = host
    return section


def trainer_config(settings: Settings) -> dict[str, Any]:
    """Build the config for a user's script, whose model is unknown. Trainer fills in each `auto`."""
    config = deepspeed_config(settings, MAX_BUCKET, 20 * MAX_BUCKET, 0.0)
    config |= dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"],
        "auto",
    )
    if settings.zero_stage == 3:
        # Without this, save_model() writes no weights.
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    return config
