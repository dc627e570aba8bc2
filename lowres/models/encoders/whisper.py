"""Whisper's encoder: on its 30 s window, on each clip's own length, or on the windows that llama.cpp gives it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers import PreTrainedConfig, WhisperConfig, WhisperFeatureExtractor, WhisperModel
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from lowres.config.stage import LLAMA_CPP_WINDOW, ModelSpec
from lowres.data.audio import SAMPLE_RATE
from lowres.device.cuda import send
from lowres.models.encoders.base import PretrainedEncoder
from lowres.models.pretrained import Pretrained

MELS_PER_FRAME = 2
SAMPLES_PER_FRAME = 320
# llama.cpp encodes a clip's window and then a silent one, and keeps all of their frames.
LLAMA_CPP_WINDOWS = 2
# Its mel power is at least 2^-24, where Whisper's is at least 1e-10. This is that floor, scaled as the features are.
LLAMA_CPP_FLOOR = (math.log10(2**-24) + 4) / 4


def _frames(samples: int) -> int:
    return max(1, math.ceil(samples / SAMPLES_PER_FRAME))


class WhisperFrames(nn.Module):
    def __init__(self, stock: WhisperEncoder, trim: bool, frames: Callable[[int], int]) -> None:
        super().__init__()
        self._frames = frames
        self.stock = stock
        self.trim = trim

    def forward(self, features: Tensor, samples: Sequence[int]) -> Tensor:
        features = features.to(self.stock.dtype)
        frames = [self._frames(count) for count in samples]
        if not self.trim:
            windows = features.unflatten(2, (-1, self.stock.max_source_positions * MELS_PER_FRAME)).transpose(1, 2)
            encoded = self.stock(windows.flatten(0, 1)).last_hidden_state
            return encoded.unflatten(0, (len(features), -1)).flatten(1, 2)[:, : max(frames)]
        return self._trimmed(features, frames)

    def _trimmed(self, features: Tensor, frames: list[int]) -> Tensor:
        """Run the layers on the clips' own lengths. The stock forward() takes only the whole window, with no mask."""
        stock = self.stock
        # A clip has an even number of mels, so the strided convolution never reads past its end.
        hidden = gelu(stock.conv2(gelu(stock.conv1(features)))).transpose(1, 2)
        positions = torch.arange(hidden.shape[1], device=hidden.device)
        hidden = hidden + stock.embed_positions(positions)
        mask = None
        if min(frames) < len(positions):  # transformers would check this on the device, which synchronizes it
            mask = positions < send(torch.tensor(frames), hidden.device)[:, None, None, None]
        for layer in stock.layers:
            hidden = layer(hidden, mask)
        return stock.layer_norm(hidden)


class Whisper(PretrainedEncoder):
    model_types = ("whisper",)
    config: WhisperConfig
    max_samples: int

    def __init__(self, source: Pretrained, config: PreTrainedConfig, spec: ModelSpec) -> None:
        super().__init__(source, config)
        self.width = config.d_model
        self.max_samples = config.max_source_positions * SAMPLES_PER_FRAME
        self._trim, self._as_llama_cpp = spec.window == "trim", spec.window == LLAMA_CPP_WINDOW
        # Whisper's front end differs between models only in its number of mel bins.
        self._extractor = WhisperFeatureExtractor(feature_size=config.num_mel_bins)

    def frames(self, samples: int) -> int:
        return _frames(self._window(samples) if self._as_llama_cpp else samples)

    def features(self, waves: Sequence[np.ndarray]) -> Tensor:
        batch = self.dummy_features(len(waves), max(map(len, waves)))
        for row, wave in zip(batch, waves, strict=True):
            mels = self.mels(wave, self._window(len(wave)))
            row[:, : mels.shape[1]] = mels
        return batch.clamp_(min=LLAMA_CPP_FLOOR) if self._as_llama_cpp else batch

    def mels(self, wave: np.ndarray, padded_to: int) -> Tensor:
        return self._extractor(
            wave, sampling_rate=SAMPLE_RATE, max_length=padded_to, return_tensors="pt"
        ).input_features[0]

    def dummy_features(self, count: int, samples: int) -> Tensor:
        return torch.zeros(count, self.config.num_mel_bins, _frames(self._window(samples)) * MELS_PER_FRAME)

    def build(self, dtype: torch.dtype, *, weights: bool) -> nn.Module:
        if weights:
            # Only the encoder's keys are mapped, so the decoder is never read from disk.
            stock = self.source.model(WhisperEncoder, self.config, dtype, key_mapping={r"^(model\.)?encoder\.": ""})
        else:
            stock = WhisperEncoder(self.config).to(dtype)
        return WhisperFrames(stock, self._trim, self.frames)

    def stored_model(self) -> nn.Module:
        return WhisperModel(self.config)

    def _window(self, samples: int) -> int:
        if self._as_llama_cpp:
            return LLAMA_CPP_WINDOWS * self.max_samples
        return _frames(samples) * SAMPLES_PER_FRAME if self._trim else self.max_samples
