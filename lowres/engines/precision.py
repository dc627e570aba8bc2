"""Number formats, and the loss scaling that every engine applies to fp16."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from lowres.config.settings import Dtype

TORCH_DTYPES: dict[Dtype, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Below the usual 2**16, which overflows at first and so costs the first steps their examples.
INITIAL_SCALE_POWER = 12
# The scale halves at an overflow, and doubles after this many steps without one.
SCALE_GROWTH_STEPS = 200


def autocast(device: torch.device, dtype: Dtype) -> AbstractContextManager[Any]:
    half = dtype != "fp32"
    return torch.autocast(device.type, TORCH_DTYPES[dtype] if half else None, enabled=half)
