"""A rough model of a step's time. It only has to rank the options, so its constants are round numbers."""

from lowres.config.gpus import Gpu
from lowres.config.settings import Settings
from lowres.engines.registry import engine_spec
from lowres.engines.spec import ModelSize
from lowres.plan.trace.meta_model import Trace

SHARE_OF_PEAK_FLOPS = 0.4
CPU = Gpu("CPU", 0, 0, flops=2.5e11, bandwidth=2e10)
# For fp32 on a GPU, which cannot use its tensor cores, and for half precision on a CPU, which emulates it.
WRONG_DTYPE_SLOWDOWN = 8
INT8_SLOWDOWN = 2
# What selective checkpointing recomputes, as a share of the forward pass's time.
SELECTIVE_PASS = 0.2
# On a CPU, a larger micro-batch is no faster, and no longer fits in the caches.
CPU_MICRO_BATCH_BYTES = 2**30
# The host's time to launch one operation. Checkpointing slows the host more than the device, and selective
# checkpointing far more, since it sends every operation through Python. scripts/count_kernels.py times both.
SECONDS_PER_OPERATION = 15e-6
CHECKPOINTED_HOST_PASSES = 1.8
SELECTIVE_HOST_PASSES = 6
# On a GPU, each forward call of an int8 layer launches about a dozen kernels, and waits for the device.
INT8_SECONDS_PER_CALL = 300e-6
LINK_BYTES_PER_SECOND = 10e9  # PCIe, between cards and to the host


def step_seconds(settings: Settings, gpu: Gpu | None, model: ModelSize, example: Trace, examples: int) -> float:
    """Estimate the time of a step in which each rank runs `examples` examples like the traced one."""
    micro_batches = -(-examples // settings.micro_batch_size)
    device = _device_seconds(settings, gpu, model, example, examples, micro_batches)
    host = micro_batches * _host_seconds(settings, gpu, model, example)
    # A GPU computes while the host launches what comes next, unless the host keeps waiting for it.
    passes = max(host, device) if gpu and settings.quantization != "int8" else host + device
    engine = engine_spec(settings)
    bytes_per_step, bytes_per_batch = engine.traffic(model)
    return engine.slowdown * (passes + (bytes_per_step + micro_batches * bytes_per_batch) / LINK_BYTES_PER_SECOND)


def _passes(settings: Settings, model: ModelSize, checkpointed: float, selective: float) -> float:
    """Count the work in forward passes: forward, backward, weight gradients, and recomputation at the given costs."""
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
    # Each pass reads all the weights, and first dequantizes them if they are quantized.
    moved = settings.dtype_bytes * model.total * (1 if settings.quantization == "none" else 2)
    return compute + micro_batches * passes * moved / device.bandwidth


def _host_seconds(settings: Settings, gpu: Gpu | None, model: ModelSize, example: Trace) -> float:
    """Estimate the host's time to launch the kernels of one micro-batch."""
    passes = _passes(settings, model, CHECKPOINTED_HOST_PASSES, SELECTIVE_HOST_PASSES)
    seconds = passes * example.operations * SECONDS_PER_OPERATION
    if gpu and settings.quantization == "int8":
        recomputed = 1 if settings.selective_checkpointing else settings.gradient_checkpointing
        seconds += (1 + recomputed) * model.quantized_layers * INT8_SECONDS_PER_CALL
    return seconds
