"""Build an unmodified transformers model and a dummy batch, for estimates: a causal LM, Whisper or an audio-LLM."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec
from lowres.device.precision import TORCH_DTYPES
from lowres.engines.registry import engine_spec
from lowres.errors import LowresError
from lowres.models.checkpointing import checkpoint_layers
from lowres.models.encoders.whisper import MELS_PER_FRAME
from lowres.models.lora import add_lora, usual_targets, with_targets
from lowres.models.pretrained import Pretrained
from lowres.models.quantizable import mark_quantizable

# For each native audio-LLM with a Whisper-like encoder: the frames per audio token, and the name of its mask.
_NATIVE = {
    "qwen2_audio": (2, "feature_attention_mask"),
    "audioflamingo3": (2, "input_features_mask"),
    "voxtral": (4, None),
}


class StockModel:
    def __init__(self, name: str) -> None:
        self._source = source = Pretrained(name, "MODEL")
        self.config: Any = source.config()
        self.stored_dtype = source.declared_dtype()
        kind = self.config.model_type
        self._auto_class: Any
        if kind == "whisper":
            self._auto_class = transformers.AutoModelForSpeechSeq2Seq
        elif kind in _NATIVE:
            self._auto_class = transformers.AutoModelForSeq2SeqLM
        elif kind == "gemma3n":  # building its vision tower needs timm
            fix = "name it in a stage's `model.pretrained`, and run `lowres launch --dry-run --no-data`"
            raise LowresError(f"{name} is a `{kind}` model, which cannot be estimated", fix=fix)
        elif type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not self.config.is_encoder_decoder:
            self._auto_class = transformers.AutoModelForCausalLM
        else:
            raise LowresError(
                f"{name} is a `{kind}` model, which cannot be estimated",
                fix=f"name a causal LM, Whisper, or an audio-LLM of one of these types: {', '.join(_NATIVE)}",
            )

    def meta_model(self, settings: Settings, lora: LoraSpec | None) -> nn.Module:
        """Build the model without weights, in `settings.dtype`, as peft and transformers would set it up to train."""
        with torch.device("meta"):
            model = self._auto_class.from_config(self.config, dtype=TORCH_DTYPES[settings.dtype])
            mark_quantizable(model, self._source)
            adapters = add_lora(model, with_targets(lora, usual_targets(self.config.model_type))) if lora else []
            # get_peft_model() leaves them in fp32, and DeepSpeed casts them with the rest.
            adapter_dtype = TORCH_DTYPES[settings.dtype if engine_spec(settings).casts_model else "fp32"]
            for parameter in adapters:
                parameter.data = parameter.data.to(adapter_dtype)
        checkpoint_layers(model, settings.gradient_checkpointing)
        return model

    def blank_batch(self, length: int, settings: Settings) -> dict[str, Tensor]:
        """Make a dummy batch with `length` text tokens in each row. An audio model also gets a full window of audio."""
        config, dtype = self.config, TORCH_DTYPES[settings.dtype]
        count = settings.micro_batch_size
        text = torch.zeros(count, length, dtype=torch.long)
        if config.model_type == "whisper":
            if length > config.max_target_positions:
                raise LowresError(f"Whisper takes at most {config.max_target_positions} labels", fix="lower --seq-len")
            return {"input_features": _blank_mels(config, count, dtype), "labels": text}
        if config.model_type not in _NATIVE:
            return {"input_ids": text, "labels": text}
        frames_per_token, mask_name = _NATIVE[config.model_type]
        audio = torch.full((count, config.audio_config.max_source_positions // frames_per_token), config.audio_token_id)
        ids, mels = torch.cat([audio, text], dim=1), _blank_mels(config.audio_config, count, dtype)
        mask = {mask_name: torch.ones(count, mels.shape[-1], dtype=torch.long)} if mask_name else {}
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids, "input_features": mels, **mask}


def _blank_mels(config: Any, count: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(count, config.num_mel_bins, config.max_source_positions * MELS_PER_FRAME, dtype=dtype)
