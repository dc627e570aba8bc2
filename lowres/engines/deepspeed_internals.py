"""The one place that relies on what DeepSpeed does not document. tests/test_engines.py covers each use."""

from typing import Any

from torch import nn


def adapt_to_cpu() -> None:
    """Call before DeepSpeed joins the process group."""
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    class PlainCpu(CPU_Accelerator):
        def create_op_builder(self, op_name: str) -> Any:
            # gloo does the same job without a compiler and a build of over a minute.
            return None if op_name == "ShareMemCommBuilder" else super().create_op_builder(op_name)

        def is_fp16_supported(self) -> bool:
            # DeepSpeed asks for fast fp16. torch computes it on every CPU, slowly, which does for a rehearsal.
            return True

    set_accelerator(PlainCpu())


def shard_length(parameter: nn.Parameter) -> int | None:
    """The elements that this rank holds, or None if ZeRO-3 has not sharded the parameter."""
    shard = getattr(parameter, "ds_tensor", None)
    return None if shard is None else shard.numel()


def full_shape(parameter: nn.Parameter) -> tuple[int, ...]:
    """A sharded parameter's own shape is (0,)."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
