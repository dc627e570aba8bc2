"""Make the libraries take their CUDA branches: while they load a model, the device tells them that it is `cuda`."""

import ctypes
import gc
import sys
from functools import partial

import torch

from tests.support.simulated_gpu.operations import run
from tests.support.simulated_gpu.runtime import NAME, RUNTIME
from tests.support.simulated_gpu.waits import wait

_LOADING_CODE = (
    *("transformers.modeling_utils", "transformers.core_model_loading", "transformers.quantizers"),
    *("transformers.integrations.accelerate", "transformers.integrations.bitsandbytes"),
    *("transformers.integrations.hub_kernels", "transformers.utils.import_utils"),
    *("kernels.", "peft.", "bitsandbytes.nn", "bitsandbytes.autograd", "accelerate.big_modeling", "accelerate.hooks"),
)
# Those that lowres reaches and that have a CUDA kernel. bitsandbytes builds the rest from these, as it does there.
_BITSANDBYTES_KERNELS = (
    *("int8_linear_matmul", "int8_mm_dequant", "quantize_4bit", "dequantize_4bit", "gemm_4bit"),
    *("quantize_blockwise", "dequantize_blockwise", "optimizer_update_32bit", "optimizer_update_8bit_blockwise"),
)
_true_type = torch.device.type.__get__
_autocast_enabled = torch.is_autocast_enabled


def _type_for_caller(device):
    kind = _true_type(device)
    return "cuda" if kind == NAME and sys._getframe(1).f_globals.get("__name__", "").startswith(_LOADING_CODE) else kind


def _int8_quantized(tensor, threshold=0.0):
    if tensor.dtype != torch.float16:
        raise ValueError(f"A must be float16, got {tensor.dtype}")
    if threshold:
        wait("int8's outliers")
    return run(torch.ops.bitsandbytes.int8_vectorwise_quant.default, tensor, threshold)


def register_bitsandbytes():
    kernels = {name: partial(run, getattr(torch.ops.bitsandbytes, name).default) for name in _BITSANDBYTES_KERNELS}
    for name, kernel in (kernels | {"int8_vectorwise_quant": _int8_quantized}).items():
        torch.library.impl(f"bitsandbytes::{name}", "PrivateUse1", kernel)


def register():
    # A built-in type's attributes can only be set through its dict.
    gc.get_referents(vars(torch.device))[0]["type"] = property(_type_for_caller)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))
    for name in ("mem_get_info", "memory_reserved", "memory_allocated", "get_device_capability"):
        setattr(torch.cuda, name, getattr(RUNTIME, name))
    # With no device named, peft and others ask about CUDA's.
    torch.is_autocast_enabled = lambda device_type=NAME: _autocast_enabled(device_type)
