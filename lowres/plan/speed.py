"""The cost model. It only has to put the options in order, so its constants are round."""

from lowres.config.gpus import Gpu
from lowres.config.settings import Settings
from lowres.engines.spec import FP32, ModelSize
from lowres.plan.trace.meta_model import Trace

SHARE_OF_PEAK_FLOPS = 0.4
CPU = Gpu("CPU", 0, 0, flops=2.5e11, bandwidth=2e10)
# A GPU without its tensor cores, and a CPU that emulates half precision.
WRONG_DTYPE_SLOWDOWN = 8
INT8_SLOWDOWN = 2
DEEPSPEED_SLOWDOWN = 1.05
# Beyond its traffic, offload makes the host and the device wait for each other.
OFFLOAD_SLOWDOWN = 1.05
# What selective checkpointing recomputes, as a share of the forward pass's time.
SELECTIVE_PASS = 0.2
# A larger micro-batch makes a CPU no busier, and outgrows its caches.
CPU_MICRO_BATCH_BYTES = 2**30
# The host's time to launch one operation. Checkpointing a layer costs it more passes than the device, and selective
# checkpointing far more, since it sends every operation through Python. scripts/count_kernels.py times both.
SECONDS_PER_OPERATION = 15e-6
CHECKPOINTED_HOST_PASSES = 1.8
SELECTIVE_HOST_PASSES = 6
# On a GPU, each forward call of an int8 layer launches about a dozen kernels, and waits for the device.
INT8_SECONDS_PER_CALL = 300e-6
LINK_BYTES_PER_SECOND = 10e9  # PCIe, between cards and to the host


def step_seconds(settings: Settings, gpu: Gpu | None, model: ModelSize, example: Trace, examples: int) -> float:
    """For one rank's `examples`, each like the traced one."""
    micro_batches = -(-examples // settings.micro_batch_size)
    device = _device_seconds(settings, gpu, model, example, examples, micro_batches)
    host = micro_batches * _host_seconds(settings, gpu, model, example)
    # A GPU computes while the host launches what comes next, unless the host keeps waiting for it.
    passes = max(host, device) if gpu and settings.quantization != "int8" else host + device
    once, for_each = _traffic(settings, model)
    seconds = passes + (once + micro_batches * for_each) / LINK_BYTES_PER_SECOND
    seconds *= DEEPSPEED_SLOWDOWN if settings.zero_stage else 1
    return seconds * (OFFLOAD_SLOWDOWN if settings.offload != "none" else 1)


def _passes(settings: Settings, model: ModelSize, checkpointed: float, selective: float) -> float:
    """Forward, backward, the weights' own gradients, and recomputation at these prices."""
    whole = settings.gradient_checkpointing
    recomputed = whole * checkpointed + (1 - whole) * settings.selective_checkpointing * selective
    return 2 + model.trainable / model.total + recomputed


def _device_seconds(
    settings: Settings, gpu: Gpu | None, model: ModelSize, example: Trace, examples: int, micro_batches: int
) -> float:
    device, passes = gpu or CPU, _passes(settings, model, 1, SELECTIVE_PASS)
    flops = example.frozen_flops + passes * example.differentiated_flops
    compute = examples * flops / (device.flops * SHARE_OF_PEAK_FLOPS)
    if (settings.dtype == "fp32") == (gpu is not None):
        compute *= WRONG_DTYPE_SLOWDOWN
    if settings.quantization == "int8":
        compute *= INT8_SLOWDOWN
    # Each pass reads all the weights, and first writes them out if they are quantized.
    moved = settings.dtype_bytes * model.total * (1 if settings.quantization == "none" else 2)
    return compute + micro_batches * passes * moved / device.bandwidth


def _host_seconds(settings: Settings, gpu: Gpu | None, model: ModelSize, example: Trace) -> float:
    """For one micro-batch."""
    passes = _passes(settings, model, CHECKPOINTED_HOST_PASSES, SELECTIVE_HOST_PASSES)
    seconds = passes * example.operations * SECONDS_PER_OPERATION
    if gpu and settings.quantization == "int8":
        recomputed = 1 if settings.selective_checkpointing else settings.gradient_checkpointing
        seconds += (1 + recomputed) * model.quantized_layers * INT8_SECONDS_PER_CALL
    return seconds


def _traffic(settings: Settings, model: ModelSize) -> tuple[float, float]:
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
