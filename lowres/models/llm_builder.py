"""Load a stage's causal LM, and prepare it for training. Every model that has one is built on this."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any, TypeVar

import torch
from transformers import AutoTokenizer

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelSpec
from lowres.device.precision import TORCH_DTYPES
from lowres.engines.registry import engine_spec
from lowres.engines.streaming import STREAMABLE
from lowres.models.causal_lm import CausalLm
from lowres.models.chat_template import LlmTokenizer
from lowres.models.checkpointing import checkpoint_layers, transformer_layers
from lowres.models.compiling import compile_layers
from lowres.models.llm import LanguageModel
from lowres.models.lora import add_lora, leave_casting_to_autocast, set_trainable, usual_targets, with_targets
from lowres.models.new_tokens import NewTokens
from lowres.models.streamed_loading import load_for_streaming
from lowres.models.token_rows import add_token_rows

M = TypeVar("M", bound=CausalLm)


class LlmBuilder:
    def __init__(
        self, spec: ModelSpec, llm: LanguageModel, lora: LoraSpec | None, tokenizer_class: Any = AutoTokenizer
    ) -> None:
        self.spec, self.llm, self._tokenizer_class = spec, llm, tokenizer_class
        self.lora = with_targets(lora, usual_targets(llm.config.model_type)) if lora else None

    @cached_property
    def tokenizer(self) -> LlmTokenizer:
        tokenizer = LlmTokenizer(self.llm.source, self.spec.new_tokens, self.llm.rows, self._tokenizer_class)
        self.llm.require_room_for(tokenizer.rows)
        return tokenizer

    @property
    def new_tokens(self) -> NewTokens:
        return self.tokenizer.new if self.spec.new_tokens else NewTokens()

    def _load_llm(self, settings: Settings, seed: int, device: torch.device, *, learns: bool) -> Any:
        """Load the LLM with its adapters. On the meta device no weights are read, and it is not quantized."""
        engine, whole, weights = engine_spec(settings), learns and settings.tuning == "full", device.type != "meta"
        # Trainable weights are kept in fp32: by the model, or under ZeRO by the optimizer.
        dtype = torch.float32 if whole and not engine.casts_model else TORCH_DTYPES[settings.dtype]
        with nullcontext() if weights else device:
            if weights and settings.layer_streaming and not whole:
                llm = load_for_streaming(self.llm, settings, device)
            elif weights:
                llm = self.llm.load(dtype, settings.quantization, None if engine.shards_weights else device)
            else:
                llm = self.llm.meta_model(dtype)
            torch.manual_seed(seed + 1)
            set_trainable(llm, add_lora(llm, self.lora), learns=learns, whole=whole)
        return llm

    def _prepare_llm(self, llm: Any, settings: Settings, device: torch.device, *, rows_learn: bool) -> None:
        """Add the speed-ups, the rows of new tokens, and checkpointing."""
        self.llm.apply_speedups(llm, packing=settings.packing)
        if (tokens := self.new_tokens).all_ids:
            size = add_token_rows(llm, llm.get_output_embeddings(), tokens, learns=rows_learn)
            llm.config.get_text_config().vocab_size = size  # beam search reads it
        checkpoint_layers(llm, settings.gradient_checkpointing, selective=settings.selective_checkpointing)
        if settings.compile and device.type != "meta":
            compile_layers(llm)

    @staticmethod
    def _for_engine(model: M, settings: Settings) -> M:
        for layer in transformer_layers(model):
            setattr(layer, STREAMABLE, True)
        if not engine_spec(settings).casts_model:
            leave_casting_to_autocast(model)
        return model
