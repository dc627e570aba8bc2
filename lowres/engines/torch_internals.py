"""The one place that uses torch's private names. tests/test_trace.py and tests/test_meter.py cover them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["NO_TORCH_FUNCTION", "TorchDispatchMode", "restride", "tensor_without_data"]

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def tensor_without_data(kind: Any, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
    """An instance of a Tensor subclass that claims to be on the CPU, so that autograd and autocast treat it as real."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides=strides, dtype=dtype, device=torch.device("cpu"))


def restride(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> None:
    with torch._C._DisableTorchDispatch():
        tensor.as_strided_(shape, strides)
