"""deepspeed.json. Writing it does not import DeepSpeed."""

from typing import Any

from lowres.config.settings import Settings
from lowres.engines.loss_scale import INITIAL_SCALE_POWER, SCALE_GROWTH_STEPS

# In elements. DeepSpeed's own default, 5e8, takes gigabytes even for a few megabytes of LoRA.
MAX_BUCKET = 50_000_000
# Smaller parameters (norms, biases) stay whole on every rank under ZeRO-3.
PERSISTENT_ELEMENTS = 10_000


def deepspeed_config(settings: Settings, trainable: int, total: int, max_grad_norm: float) -> dict[str, Any]:
    config: dict[str, Any] = {
        # The loop splits each step itself and marks its end, so DeepSpeed's batch arithmetic must do nothing.
        "train_micro_batch_size_per_gpu": settings.micro_batch_size,
        "gradient_accumulation_steps": 1,
        # Left out, it would be 1.0.
        "gradient_clipping": max_grad_norm,
        "bf16": {"enabled": settings.dtype == "bf16"},
        "fp16": {"enabled": settings.dtype == "fp16"},
        "zero_optimization": _zero_section(settings, trainable, total),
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


def _zero_section(settings: Settings, trainable: int, total: int) -> dict[str, Any]:
    section: dict[str, Any] = {"stage": settings.zero_stage, "reduce_bucket_size": min(trainable, MAX_BUCKET)}
    if settings.zero_stage == 3:
        gathered = min(total // 10, MAX_BUCKET)
        section |= {
            "stage3_prefetch_bucket_size": gathered,
            "stage3_max_live_parameters": 2 * gathered,
            "stage3_max_reuse_distance": 2 * gathered,
            "stage3_param_persistence_threshold": min(PERSISTENT_ELEMENTS, total // 1000),
        }
    else:
        section["allgather_bucket_size"] = min(trainable, MAX_BUCKET)
    host = {"device": "cpu", "pin_memory": settings.device == "cuda"}
    if settings.offload != "none":
        section["offload_optimizer"] = host
    if settings.offload == "parameters":
        section["offload_param"] = host
    return section
