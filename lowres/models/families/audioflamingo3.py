"""Audio Flamingo 3, on one window of 30 s."""

from typing import Any

from torch import nn
from transformers.models.audioflamingo3 import modeling_audioflamingo3 as stock_code

from lowres.models.families.native import Native
from lowres.models.families.qwen2_audio import MaskedWhisper


class _Tower(MaskedWhisper):
    def stock(self) -> nn.Module:
        return stock_code.AudioFlamingo3Encoder(self.config)


class AudioFlamingo3(Native):
    tower = _Tower

    def stock_class(self) -> Any:
        return stock_code.AudioFlamingo3ForConditionalGeneration

    def stock_projector(self) -> nn.Module:
        return stock_code.AudioFlamingo3MultiModalProjector(self.config)
