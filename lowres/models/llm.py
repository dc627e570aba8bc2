"""The causal language model: loaded, perhaps quantized, perhaps checkpointed."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, BitsAndBytesConfig

from lowres.config.settings import Quantization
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
        return AutoModelForCausalLM.from_config(self.config, dtype=dtype)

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


def checkpoint_layers(llm: Any, share: float) -> None:
    """Recompute this share of the layers in the backward pass."""
    if not share:
        return
    if not llm.supports_gradient_checkpointing:
        raise LowresError(
            f"{type(llm).__name__} cannot use gradient checkpointing",
            key="model.llm",
            fix="pass `--set profile.gradient_checkpointing=false`",
        )
    # The reentrant kind gives LoRA no gradient when the layer's input needs none.
    llm.activation_checkpointing_enable({"use_reentrant": False})
    llm.disable_input_require_grads()
