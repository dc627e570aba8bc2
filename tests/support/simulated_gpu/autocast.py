"""CUDA's autocast rules, which differ from the CPU's. They are read from the header that torch ships."""

import re
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.simulated_gpu.operations import ATEN, OTHERS, overload
from tests.support.simulated_gpu.runtime import NAME

_KEY = "AutocastPrivateUse1"


def _is_cast(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return is_float and value.device.type == NAME


def _cast_and_run(operation, rule, *args, **kwargs):
    given, half = tree_leaves((args, kwargs)), torch.get_autocast_dtype(NAME)
    if rule == "RNN" and half != torch.float16:
        raise AssertionError("cuDNN would run this RNN in fp16, and only fp16 training scales the loss")
    stays_half = rule == "PROMOTE" and all(value.dtype == half for value in filter(_is_cast, given))
    dtype = half if stays_half or rule in ("LOWER_PRECISION_FP", "RNN") else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        if not (rule == "FP32_SET_OPT_DTYPE" and any(isinstance(value, torch.dtype) for value in given)):
            args, kwargs = tree_map_only(_is_cast, lambda tensor: tensor.to(dtype), (args, kwargs))
        return operation(*args, **kwargs)


def _refuse(*_, **__):
    raise RuntimeError("torch.nn.functional.binary_cross_entropy is unsafe to autocast")


def register():
    OTHERS.fallback(torch.library.fallthrough_kernel, _KEY)
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    rules = {f"{kind}.{form}": "RNN" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")}
    for rule in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        (listed,) = re.findall(rf"#define AT_FORALL_{rule}\(_\)(.*)", header)
        rules |= {entry.replace(", ", "."): rule for entry in re.findall(r"_\(([\w, ]+)\)", listed)}
    for name, rule in rules.items():
        ATEN.impl(name, partial(_cast_and_run, overload(name), rule), _KEY)
    ATEN.impl("binary_cross_entropy", _refuse, _KEY)
