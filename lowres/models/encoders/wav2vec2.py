"""wav2vec 2.0 and the models built like it, which read the waveform itself."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoFeatureExtractor, AutoModel, PreTrainedConfig

from lowres.config.stage import ModelSpec
from lowres.data.audio import SAMPLE_RATE
from lowres.engines.base import GATHER_WHOLE
from lowres.errors import LowresError
from lowres.models.encoders.base import PretrainedEncoder
from lowres.models.pretrained import Pretrained


class ClipByClip(nn.Module):
    """Encodes each clip alone, since group norm and the convolutions read padding even under an attention mask."""

    def __init__(self, stock: Any, min_samples: int) -> None:
        super().__init__()
        self.stock = stock
        self.min_samples = min_samples
        setattr(self, GATHER_WHOLE, True)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.stock.feature_extractor.training = False  # otherwise it sets `requires_grad` on its input, and may fail
        return self

    def forward(self, features: Tensor, samples: Sequence[int]) -> Tensor:
        clips = zip(features.to(self.stock.dtype), samples, strict=True)
        frames = [self.stock(wave[None, : max(count, self.min_samples)]).last_hidden_state[0] for wave, count in clips]
        return pad_sequence(frames, batch_first=True)


class Wav2Vec2(PretrainedEncoder):
    model_types = ("wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio", "unispeech", "unispeech-sat")
    has_spectrogram = False

    def __init__(self, source: Pretrained, config: PreTrainedConfig, spec: ModelSpec) -> None:
        super().__init__(source, config)
        self.width = config.hidden_size
        self._convolutions = list(zip(config.conv_kernel, config.conv_stride, strict=True))
        self._min_samples = 1
        for kernel, stride in reversed(self._convolutions):
            self._min_samples = (self._min_samples - 1) * stride + kernel
        if getattr(config, "add_adapter", False):
            raise LowresError(
                f"{source.name} has an output adapter for its own decoder, which is not supported",
                key=source.key,
                fix="use the encoder that it was made from",
            )

    def frames(self, samples: int) -> int:
        length = max(samples, self._min_samples)
        for kernel, stride in self._convolutions:
            length = (length - kernel) // stride + 1
        return length

    def features(self, waves: Sequence[np.ndarray]) -> Tensor:
        batch = self.dummy_features(len(waves), max(map(len, waves)))
        for row, wave in zip(batch, waves, strict=True):
            row[: len(wave)] = self._extractor(wave, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values[0]
        return batch

    def dummy_features(self, count: int, samples: int) -> Tensor:
        return torch.zeros(count, max(samples, self._min_samples))

    def build(self, dtype: torch.dtype, *, weights: bool) -> nn.Module:
        if weights:
            # Fine-tuned models drop this vector, which only masks frames in training.
            stock = self.source.model(AutoModel, self.config, dtype, unused=("masked_spec_embed",))
        else:
            stock = AutoModel.from_config(self.config, dtype=dtype)
        return ClipByClip(stock, self._min_samples)

    @cached_property
    def _extractor(self) -> Any:
        return self.source.load(AutoFeatureExtractor, "preprocessor_config.json")
