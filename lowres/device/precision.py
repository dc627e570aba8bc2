"""The torch dtype and the autocast context for each `dtype` setting."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from lowres.config.settings import Dtype

TORCH_DTYPES: dict[Dtype, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, dtype: Dtype) -> AbstractContextManager[Any]:
    half = dtype != "fp32"
    return torch.autocast(device.type, TORCH_DTYPES[dtype] if half else None, enabled=half)
