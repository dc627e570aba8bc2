"""All uses of undocumented parts of DeepSpeed and its integrations. The engine and resume tests cover them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from accelerate.state import AcceleratorState
from torch import Tensor, nn
from transformers.integrations import is_deepspeed_zero3_enabled, unset_hf_deepspeed_config


def adapt_to_cpu() -> None:
    """Make DeepSpeed run on any CPU, with no compiler. Call this before DeepSpeed joins the process group."""
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    class PlainCpu(CPU_Accelerator):
        def create_op_builder(self, op_name: str) -> Any:
            # gloo does the same job, and needs neither a compiler nor a build of over a minute.
            return None if op_name == "ShareMemCommBuilder" else super().create_op_builder(op_name)

        def is_fp16_supported(self) -> bool:
            # DeepSpeed requires fast fp16. torch computes it slowly on every CPU, which is enough for a trial run.
            return True

    set_accelerator(PlainCpu())


@contextmanager
def loading_whole() -> Iterator[None]:
    """Under ZeRO-3, keep from_pretrained() from sharding what it loads. The engine shards it when it starts."""
    sharding = is_deepspeed_zero3_enabled()
    if sharding:
        unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if sharding:
            AcceleratorState().deepspeed_plugin.set_deepspeed_weakref()


def shard_length(parameter: nn.Parameter) -> int | None:
    """Return the number of elements that this rank holds, or None if ZeRO-3 has not sharded the parameter."""
    shard = getattr(parameter, "ds_tensor", None)
    return None if shard is None else shard.numel()


def gathered(parameter: nn.Parameter) -> AbstractContextManager[object]:
    """Return a context in which a parameter can be read whole. If it is sharded, every rank must enter it."""
    if shard_length(parameter) is None:
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(parameter)


def fp32_partitions(engine: Any) -> list[Tensor]:
    """Return the flat fp32 tensors that this rank's optimizer updates."""
    zero = engine.optimizer
    return (
        zero.fp32_partitioned_groups_flat
        if engine.zero_optimization_stage() == 3
        else zero.single_partition_of_fp32_groups
    )


def loss_scale(engine: Any) -> tuple[float, int]:
    """Return the loss scale, and the number of steps since it last changed."""
    scaler = engine.optimizer.loss_scaler
    since_overflow = scaler.cur_iter - scaler.last_overflow_iter - 1
    return float(scaler.cur_scale), since_overflow and (since_overflow - 1) % scaler.scale_window + 1


def set_loss_scale(engine: Any, scale: float, steps_at_scale: int) -> None:
    scaler = engine.optimizer.loss_scaler
    scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = scale, steps_at_scale, -1


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    """Return a parameter's unsharded shape. Under ZeRO-3, its `shape` is (0,)."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
