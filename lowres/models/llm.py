"""The causal language model: loaded, perhaps quantized, perhaps checkpointed."""

from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from lowres.config.settings import Quantization
from lowres.engines.base import QUANTIZABLE
from lowres.errors import LowresError
from lowres.models.pretrained import Pretrained


class LanguageModel:
    def __init__(self, name: str) -> None:
        self.source = Pretrained(name, "model.llm")
        self.config = self.source.config()
        if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING or self.config.is_encoder_decoder:
            raise LowresError(
                f"{name} is a `{self.config.model_type}` model, not a causal language model",
                key=self.source.key,
                fix="use a decoder-only model, such as Llama, Qwen, Mistral or GPT-2",
            )
        if getattr(self.config, "quantization_config", None):
            raise LowresError(
                f"{name} is quantized already",
                key=self.source.key,
                fix="use the model that it was made from; the profile's `quantization` does the rest",
            )

    @property
    def max_positions(self) -> int | None:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    def skeleton(self, dtype: torch.dtype) -> Any:
        llm = AutoModelForCausalLM.from_config(self.config, dtype=dtype)
        mark_quantizable(llm)
        return llm

    def load(self, dtype: torch.dtype, quantization: Quantization, device: torch.device | None) -> Any:
        """With no `device`, the engine places the weights."""
        options: dict[str, Any] = {} if device is None else {"device_map": {"": device}}
        if quantization == "int8":
            options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
        elif quantization == "nf4":
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=dtype,
                # ZeRO-3 gathers and offloads weights in buffers of one dtype.
                bnb_4bit_quant_storage=dtype,
            )
        return self.source.model(AutoModelForCausalLM, self.config, dtype, **options)


def inner_linear_layers(model: Any) -> dict[str, nn.Module]:
    """All but the output head: the layers that bitsandbytes replaces, and that LoRA can adapt."""
    head = model.get_output_embeddings()
    modules = model.named_modules()
    return {name: module for name, module in modules if isinstance(module, nn.Linear | Conv1D) and module is not head}


def mark_quantizable(model: Any) -> None:
    for layer in inner_linear_layers(model).values():
        setattr(layer, QUANTIZABLE, True)


def checkpoint_layers(llm: Any, share: float) -> None:
    """Recompute this share of the layers in the backward pass. The planner notes a model that cannot."""
    if not share or not llm.supports_gradient_checkpointing:
        return
    # The reentrant kind gives LoRA no gradient when the layer's input needs none.
    llm.activation_checkpointing_enable({"use_reentrant": False})
    llm.disable_input_require_grads()
    layers = [module for module in llm.modules() if isinstance(module, GradientCheckpointingLayer)]
    # The first ones: by the time that they are recomputed, the later layers' activations have been freed.
    for layer in layers[round(share * len(layers)) :]:
        layer.gradient_checkpointing = False
