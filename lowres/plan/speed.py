"""The cost model. It only has to put the options in order, so its constants are round."""

from lowres.config.gpus import Gpu
from lowres.config.settings import Settings
from lowres.engines.memory_share import FP32, Inventory
from lowres.plan.trace.skeleton import Trace

SHARE_OF_PEAK_FLOPS = 0.4
CPU = Gpu("CPU", 0, 0, flops=2.5e11, bandwidth=2e10)
# A GPU without its tensor cores, and a CPU that emulates half precision.
WRONG_DTYPE_SLOWDOWN = 8
INT8_SLOWDOWN = 2
DEEPSPEED_SLOWDOWN = 1.05
# What selective checkpointing recomputes, as a share of the forward pass's time.
SELECTIVE_PASS = 0.2
# A larger micro-batch makes a CPU no busier, and outgrows its caches.
CPU_MICRO_BATCH_BYTES = 2**30
SECONDS_PER_OPERATION = 10e-6
LINK_BYTES_PER_SECOND = 10e9  # PCIe, between cards and to the host


def step_seconds(settings: Settings, gpu: Gpu | None, model: Inventory, example: Trace, examples: int) -> float:
    """For one rank's `examples`, each like the traced one."""
    device = gpu or CPU
    micro_batches = -(-examples // settings.micro_batch_size)
    # Forward, backward, recomputation, and the weights' own gradients.
    whole = settings.gradient_checkpointing
    passes = 2 + whole + (1 - whole) * settings.selective_checkpointing * SELECTIVE_PASS + model.trainable / model.total
    flops = example.frozen_flops + passes * example.differentiated_flops
    compute = examples * flops / (device.flops * SHARE_OF_PEAK_FLOPS)
    if (settings.dtype == "fp32") == (gpu is not None):
        compute *= WRONG_DTYPE_SLOWDOWN
    if settings.quantization == "int8":
        compute *= INT8_SLOWDOWN

    each = passes * example.operations * SECONDS_PER_OPERATION
    if settings.quantization != "none":
        each += passes * 2 * settings.dtype_bytes * model.total / device.bandwidth  # dequantized, then read
    once, for_each = _traffic(settings, model)
    seconds = compute + micro_batches * (each + for_each / LINK_BYTES_PER_SECOND) + once / LINK_BYTES_PER_SECOND
    return seconds * (DEEPSPEED_SLOWDOWN if settings.zero_stage else 1)


def _traffic(settings: Settings, model: Inventory) -> tuple[float, float]:
    """Bytes over the link, once a step and for each micro-batch."""
    gradients = FP32 * model.trainable
    weights = model.frozen_bytes + settings.dtype_bytes * model.trainable
    remote = 1 - 1 / settings.world_size
    once, for_each = (2 * remote * gradients, 0.0) if settings.zero_stage < 2 else (0.0, 2 * remote * gradients)
    if settings.zero_stage == 3:
        for_each += 2 * remote * weights
    if settings.offload != "none":
        for_each += gradients / settings.world_size
        once += 4 * gradients / settings.world_size  # also stands for the optimizer's work on the CPU
    if settings.offload == "parameters":
        for_each += 2 * weights / settings.world_size
    return once, for_each
