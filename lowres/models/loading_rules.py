"""What from_pretrained() would do with each weight, for code that loads or plans without it.

transformers has no public way to ask, so tests/test_streaming.py compares these with real loads.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

# By `model_type`: the layers that stay unquantized besides the head, as patterns for `llm_int8_skip_modules`.
# Gemma 3n mixes its residual streams with matrices as small as 4 by 4, which 4 bits would only harm.
SPARED_LAYERS = {"gemma3n_text": [r".*altup\w*", ".*laurel"]}


def quantized_layers(model: Any) -> dict[str, nn.Module]:
    """Return the layers that bitsandbytes would replace."""
    kept = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    # transformers spares the last parameter, which it finds before weights are tied. Once tied, it may be another.
    untied, tied = (list(model.named_parameters(remove_duplicate=it))[-1][0] for it in (False, True))
    if tied != untied and tied not in model.all_tied_weights_keys.values():
        kept.remove(tied.removesuffix(".weight"))
    kept += SPARED_LAYERS.get(model.config.model_type, [])
    return {
        name: module
        for name, module in model.named_modules()
        if (type(module) is nn.Linear or isinstance(module, Conv1D)) and should_convert_module(name, kept)
    }


def is_skipped(name: str, skipped: Iterable[str]) -> bool:
    """Whether `llm_int8_skip_modules` spares this module in any version. Before 5, a name could match in the middle."""
    for pattern in skipped:
        with suppress(re.error):
            if f".{pattern}." in f".{name}." or not should_convert_module(name, [pattern]):
                return True
    return False


def loaded_names(model: Any, stored: Iterable[str], renames: Mapping[str, str] | None) -> dict[str, str]:
    """Return the name that each stored tensor would get in the model. `renames` is from_pretrained's `key_mapping`."""
    rules, own = get_model_conversion_mapping(model, dict(renames) if renames else None), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    names = {name: rename_source_key(name, renamings, converters, model.base_model_prefix, own)[0] for name in stored}
    return {name: name if name in own and renamed not in own else renamed for name, renamed in names.items()}


def loaded_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the dtype in which each tensor of a model built in `dtype` would load. Some, like routers, stay fp32."""
    patterns = {re.compile(pattern.replace("*", ".*")): kept for pattern, kept in model._get_dtype_plan(dtype).items()}
    return {
        name: next((kept for pattern, kept in patterns.items() if pattern.search(name)), tensor.dtype)
        for name, tensor in model.state_dict().items()
    }
