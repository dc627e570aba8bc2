"""The one place that uses torch's private names. The tests of traces, meters and compiling cover them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

__all__ = [
    "NO_TORCH_FUNCTION",
    "TorchDispatchMode",
    "in_dispatch_mode",
    "independent_sizes",
    "restride",
    "tensor_without_data",
]

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def tensor_without_data(kind: Any, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
    """Create a `kind` tensor with no data. It claims to be on the CPU, so autograd and autocast treat it as real."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides=strides, dtype=dtype, device=torch.device("cpu"))


def in_dispatch_mode() -> bool:
    return _get_current_dispatch_mode() is not None


def independent_sizes() -> AbstractContextManager[Any]:
    """Stop torch.compile from assuming that two sizes are always equal because they are equal at the first call."""
    return shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


def restride(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> None:
    with torch._C._DisableTorchDispatch():
        tensor.as_strided_(shape, strides)
