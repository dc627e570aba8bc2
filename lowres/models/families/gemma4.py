"""Gemma 4's sizes that take audio, without their vision tower."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.gemma4 import modeling_gemma4 as stock_code

from lowres.data.audio import SAMPLE_RATE
from lowres.models.chat_template import AudioTemplate
from lowres.models.families.native import Native
from lowres.models.families.towers import HOP, Tower, halved
from lowres.models.pretrained import Pretrained

_MIN_SAMPLES = HOP + 1  # for one mel frame


class _Tower(Tower):
    lora_targets = ("q_proj.linear", "v_proj.linear")
    max_samples = 30 * SAMPLE_RATE  # its feature extractor cuts longer audio

    def __init__(self, source: Pretrained, config: PreTrainedConfig) -> None:
        super().__init__(source, config)
        self.width = config.output_proj_dims
        # The released values are beyond fp16. These do as well: scores are capped at 50, and linear layers clipped.
        self.config.update({"attention_invalid_logits_value": -1e4, "gradient_clipping": torch.finfo(torch.half).max})

    @property
    def mel_bins(self) -> int:
        return self.config.subsampling_conv_channels[0]

    def stock(self) -> nn.Module:
        return stock_code.Gemma4AudioModel(self.config)

    def frames(self, samples: int) -> int:
        return halved(halved(self.mel_frames(samples)))

    def mel_frames(self, samples: int) -> int:
        return (max(samples, _MIN_SAMPLES) - 1) // HOP

    def mels(self, wave: np.ndarray) -> Tensor:
        padded = np.pad(wave, (0, max(0, _MIN_SAMPLES - len(wave))))
        return self.extractor([padded], return_tensors="pt").input_features[0].T

    def encode(self, stock: Any, mels: Tensor, samples: int) -> Tensor:
        return stock(mels[:, : self.mel_frames(samples)].T[None]).last_hidden_state[0]


class Gemma4(Native):
    tower = _Tower
    projector_path = "model.embed_audio"
    may_tie_head = True

    def stock_class(self) -> Any:
        return stock_code.Gemma4ForConditionalGeneration

    def stock_projector(self) -> nn.Module:
        return stock_code.Gemma4MultimodalEmbedder(self.config.audio_config, self.config.text_config)

    def audio_template(self, tokenizer: Any) -> AudioTemplate:
        around = tokenizer.convert_ids_to_tokens([self.config.boa_token_id, self.config.eoa_token_index])
        return super().audio_template(tokenizer)._replace(around=tuple(around))
