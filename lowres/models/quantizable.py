"""Load a pretrained part of a model, such as an LLM or Whisper's decoder, and quantize it if asked."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, Literal

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from lowres.config.settings import Quantization
from lowres.engines.base import FP32_SCALES, QUANTIZABLE
from lowres.models.loading_rules import SPARED_LAYERS, quantized_layers
from lowres.models.pretrained import Pretrained
from lowres.models.stored_nf4 import store_codes_as


class QuantizablePart(ABC):
    prefix = ""  # tells its weights from those of another part of the same files, in the cache of converted weights

    def __init__(
        self, source: Pretrained, config: PreTrainedConfig, model_class: Any, renames: dict[str, str] | None
    ) -> None:
        source.require_loadable()
        self.source, self.config, self._model_class, self._renames = source, config, model_class, renames
        self._key_options: dict[str, Any] = {"key_mapping": renames} if renames else {}

    @abstractmethod
    def _construct(self, dtype: torch.dtype) -> Any: ...

    def meta_model(self, dtype: torch.dtype) -> Any:
        """Build the module without its weights, and mark the layers that quantization would replace."""
        module = self._construct(dtype)
        mark_quantizable(module, self.source, self._renames)
        return module

    def stored_bytes(self) -> int:
        """Estimate the bytes that this part takes in its files, from its config."""
        with torch.device("meta"):
            module = self.meta_model(torch.float32)
        return self.source.stored_bytes(module, (it for it in module.modules() if getattr(it, QUANTIZABLE, False)))

    def spared_weights(self) -> int:
        """Count the weights that lowres would quantize, but that files in NF4 hold unquantized."""
        with torch.device("meta"):
            layers = quantized_layers(self.meta_model(torch.float32)).values()
        return sum(it.get_parameter("weight").numel() for it in layers if not getattr(it, QUANTIZABLE, False))

    @property
    def is_renamed(self) -> bool:
        """Whether its files name its tensors as part of a larger model."""
        return bool(self._renames)

    def load_whole(self, dtype: torch.dtype | Literal["auto"]) -> Any:
        """Load the module on the CPU, unquantized, as an export needs it."""
        return self.source.model(self._model_class, self.config, dtype, **self._key_options)

    def load_mapped(self) -> Any:
        """Load the module on the CPU in its files' dtypes. Its weights are then mapped from them, and not read."""
        stored, counts = self.source.tensors(lambda _: True), Counter[torch.dtype]()
        for tensor in stored.values():
            counts[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
        module = self.load_whole(counts.most_common(1)[0][0])
        for name, parameter in module.named_parameters():
            own = stored.get(name, parameter)
            if own.dtype != parameter.dtype and torch.equal(own.to(parameter.dtype), parameter):
                parameter.data = own  # loading has rounded it to the dtype of the others
        return module

    def load(self, dtype: torch.dtype, quantization: Quantization, device: torch.device | None) -> Any:
        """Load the module with its weights. If `device` is None, the engine places them."""
        if self.source.nf4:
            return self._load_stored_nf4(dtype, quantization, device)
        options: dict[str, Any] = self._key_options | ({} if device is None else {"device_map": {"": device}})
        spared = SPARED_LAYERS.get(self.config.model_type)
        skipped = spared and ["lm_head", *spared]  # a list replaces transformers' own
        if quantization == "int8":
            options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
        elif quantization == "nf4":
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                llm_int8_skip_modules=skipped,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=dtype,
                # ZeRO-3 gathers and offloads weights in buffers of one dtype.
                bnb_4bit_quant_storage=dtype,
            )
        module = self.source.model(self._model_class, self.config, dtype, **options)
        if quantization == "int8":
            from lowres.models.int8 import replace_int8_layers  # bitsandbytes is slow to import

            replace_int8_layers(module)
        keep_nf4_layout(module)
        return module

    def _load_stored_nf4(self, dtype: torch.dtype, quantization: Quantization, device: torch.device | None) -> Any:
        assert quantization != "int8", "the planner never quantizes stored codes again"
        keep_codes = quantization == "nf4"
        module = self.source.model(self._model_class, self.config, dtype, keep_codes=keep_codes, **self._key_options)
        keep_nf4_layout(module)
        if device is None:
            store_codes_as(module, dtype)
        return module if device is None else module.to(device)


def keep_nf4_layout(model: Any) -> None:
    """On a CPU with AVX-512 BF16, evaluation would repack NF4 weights permanently, and always compute in bf16."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False


def inner_linear_layers(model: Any) -> dict[str, nn.Module]:
    """Return the linear layers except the output head. LoRA can adapt these."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    modules = model.named_modules()
    return {name: module for name, module in modules if isinstance(module, nn.Linear | Conv1D) and module is not head}


def mark_quantizable(model: Any, source: Pretrained, renames: dict[str, str] | None = None) -> None:
    """Mark the layers that quantization would replace or, if the files are in NF4, those that it has replaced."""
    nf4 = source.nf4
    for layer in (nf4.layers(model, renames) if nf4 else quantized_layers(model)).values():
        setattr(layer, QUANTIZABLE, True)
        setattr(layer, FP32_SCALES, bool(nf4 and not nf4.double))


def mark_unquantized(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(QUANTIZABLE, None)
