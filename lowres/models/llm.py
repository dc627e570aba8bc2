"""The causal language model of an audio-LLM, and the speed-ups that its family supports."""

import copy
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from lowres.config.settings import Settings
from lowres.config.sizes import format_bytes
from lowres.device.precision import TORCH_DTYPES
from lowres.errors import LowresError
from lowres.models.chunked_head import ChunkedHead
from lowres.models.new_tokens import KEY as NEW_TOKENS
from lowres.models.packing import attention, varlen
from lowres.models.per_layer_embeddings import table_shape
from lowres.models.pretrained import Pretrained
from lowres.models.quantizable import QuantizablePart

# These are tested to mix tokens only in attention, to use the given position ids, and to do no more to their logits
# than `ChunkedHead` does. In another family, a packed row might silently attend to its neighbour.
SPEEDUP_FAMILIES = (
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral"),
    *("gemma3n_text", "gemma4_text", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen3", "smollm3"),
)

ANOTHER_LLM = "use an LLM of another kind, such as Llama, Qwen, Mistral or Gemma"
# What a part's name may begin with in the files of a larger model. That depends on the model and on transformers.
ANY_PREFIX = r"^(?:thinker\.)?(?:model\.)?"
INNER_LLM_RENAMES = {
    ANY_PREFIX + r"language_model\.lm_head\.": "lm_head.",
    ANY_PREFIX + r"language_model\.model\.": "model.",
    ANY_PREFIX + r"language_model\.": "model.",
    r"^thinker\.model\.": "model.",
    r"^thinker\.lm_head\.": "lm_head.",
}
# As a causal LM, transformers would load these with their towers, which only take memory.
_WITH_TOWERS = ("gemma3n", "gemma4")


class LanguageModel(QuantizablePart):
    def __init__(
        self, source: Pretrained, config: PreTrainedConfig | None = None, renames: dict[str, str] | None = None
    ) -> None:
        """Describe the LLM in `source`. Pass `config` and `renames` if it is only one part of the model there."""
        config = config or source.config()
        if config.model_type in _WITH_TOWERS:
            config, renames = config.get_text_config(), INNER_LLM_RENAMES
        super().__init__(source, config, AutoModelForCausalLM, renames)
        name = source.name
        remote_code = source.trusted and "AutoModelForCausalLM" in getattr(self.config, "auto_map", ())
        if not (remote_code or type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING) or self.config.is_encoder_decoder:
            raise LowresError(
                f"{name} is a `{self.config.model_type}` model, not a causal language model",
                key=self.source.key,
                fix="use a decoder-only model, such as Llama or Qwen; an audio-LLM goes in `model.pretrained`",
            )

    def _construct(self, dtype: torch.dtype) -> Any:
        config = copy.deepcopy(self.config)  # new tokens change the model's
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=self.source.trusted)

    @property
    def max_positions(self) -> int | None:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @property
    def rows(self) -> int:
        """The number of pretrained embeddings."""
        return self.config.get_text_config().vocab_size

    def output_matrix(self) -> str:
        """Return the name of the output layer's weights, which are the embeddings' if the two are tied."""
        with torch.device("meta"):
            llm = self._construct(torch.float32)
        return next(name for name, it in llm.named_parameters() if it is llm.get_output_embeddings().weight)

    @property
    def why_not_packed(self) -> str | None:
        if self.config.model_type not in SPEEDUP_FAMILIES:
            return f"`{self.config.model_type}` models are not known to keep packed rows apart"
        if self.config.model_type == "gemma2":
            return "this LLM caps its attention scores, which SDPA cannot do"
        return None

    @cached_property
    def suits_varlen(self) -> bool:
        """Whether FlashAttention's variable-length kernel, which has no dropout, can run this LLM's packed rows."""
        config = self.config.get_text_config()
        layers = config.per_layer_config
        widths = {getattr(it, "head_dim", None) or it.hidden_size // it.num_attention_heads for it in layers}
        has_dropout = any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
        return all(map(varlen.takes_head_width, widths)) and not has_dropout

    @property
    def has_uniform_layers(self) -> bool:
        """False if layers that look alike cannot stand for one another, since the LLM picks their inputs by number."""
        return not self.config.model_type.startswith(_WITH_TOWERS)

    def notes(self, settings: Settings) -> Iterator[str]:
        if self.config.model_type == "gemma3n_text" and settings.dtype == "fp16":
            yield (
                "warning: Gemma 3n's activations overflow in fp16, so its loss may not be finite; "
                "use a GPU that has bf16, or set `dtype: fp32` in the profile"
            )
        if (shape := table_shape(self.config)) and (settings.quantization != "none" or settings.layer_streaming):
            size = format_bytes(math.prod(shape) * TORCH_DTYPES[settings.dtype].itemsize)
            yield f"this LLM's per-layer embeddings take {size}, and can be neither quantized nor streamed"

    def require_room_for(self, rows: int) -> None:
        """Check that the embeddings can grow to this many rows."""
        if rows > self.rows and table_shape(self.config):
            raise LowresError(
                "this LLM's per-layer embeddings have no rows for tokens beyond its vocabulary",
                key=NEW_TOKENS,
                fix="use tokens that it has in reserve, such as `<unused0>`",
            )

    def apply_speedups(self, llm: Any, *, packing: bool) -> None:
        if self.config.model_type in SPEEDUP_FAMILIES:
            divisor = getattr(self.config, "logits_scaling", 1)
            cap = getattr(self.config, "final_logit_softcapping", None)
            llm.set_output_embeddings(ChunkedHead(llm.get_output_embeddings(), divisor, cap))
        if packing:
            assert not self.why_not_packed
            llm.set_attn_implementation(attention.NAME)
