"""Qwen2-Audio, and its Whisper-like encoder, which other families reuse."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers import PreTrainedConfig
from transformers.models.qwen2_audio import modeling_qwen2_audio as stock_code

from lowres.data.audio import SAMPLE_RATE
from lowres.models.families.native import Native
from lowres.models.families.towers import HOP, Tower, halved
from lowres.models.pretrained import Pretrained

# A clip with fewer mel frames would give no audio token.
_MIN_MELS = 3


def unpadded_mels(samples: int) -> int:
    return max(_MIN_MELS, -(-samples // HOP))


class MaskedWhisper(Tower):
    """A Whisper-like encoder without padding. It matches the stock model, which pads to 30 s and masks the padding."""

    max_samples: int | None

    def __init__(self, source: Pretrained, config: PreTrainedConfig) -> None:
        super().__init__(source, config)
        self.max_samples = 2 * HOP * config.max_source_positions

    def stock(self) -> nn.Module:
        return stock_code.Qwen2AudioEncoder(self.config)

    def frames(self, samples: int) -> int:
        return halved(unpadded_mels(samples)) // 2

    def mel_frames(self, samples: int) -> int:
        """Count the clip's mel frames, plus the few frames of padding that the convolutions read."""
        return min(unpadded_mels(samples) + 4, 2 * self.config.max_source_positions)

    def mels(self, wave: np.ndarray) -> Tensor:
        padded_to = HOP * self.mel_frames(len(wave))
        return self.extractor(
            wave, sampling_rate=SAMPLE_RATE, max_length=padded_to, return_tensors="pt"
        ).input_features[0]

    def encode(self, stock: Any, mels: Tensor, samples: int) -> Tensor:
        length = halved(unpadded_mels(samples))
        hidden = gelu(stock.conv2(gelu(stock.conv1(mels[None, :, : self.mel_frames(samples)]))))
        hidden = hidden[..., :length].transpose(1, 2) + stock.embed_positions.weight[:length]
        for layer in stock.layers:
            hidden = layer(hidden, None)
        return stock.layer_norm(stock.avg_pooler(hidden.transpose(1, 2)).transpose(1, 2))[0]


class Qwen2Audio(Native):
    tower = MaskedWhisper

    def stock_class(self) -> Any:
        return stock_code.Qwen2AudioForConditionalGeneration

    def stock_projector(self) -> nn.Module:
        return stock_code.Qwen2AudioMultiModalProjector(self.config)
