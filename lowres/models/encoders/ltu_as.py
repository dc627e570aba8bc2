"""LTU-AS's encoder: the outputs of all of Whisper's layers, pooled in time, then its time and layer-wise transformer.

The transformer's tensors have the names that LTU-AS's checkpoints use.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from lowres.config.stage import ModelSpec
from lowres.errors import LowresError
from lowres.models.encoders.whisper import MELS_PER_FRAME, SAMPLES_PER_FRAME, Whisper, WhisperFrames
from lowres.models.pretrained import source_of

_FRAMES = 500
_POOL_SIZE = 20
_FFT_SAMPLES = 400


class PooledLayers(nn.Module):
    def __init__(self, stock: WhisperEncoder) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, features: Tensor, samples: Sequence[int]) -> Tensor:
        """Return every layer's output, pooled in time, as (clips, times, layers x width)."""
        stock = self.stock
        hidden = gelu(stock.conv2(gelu(stock.conv1(features.to(stock.dtype))))).transpose(1, 2)
        clips, frames, width = hidden.shape
        hidden = hidden + stock.embed_positions(torch.arange(frames, device=hidden.device))
        # The number of layers comes from the config, since a trace runs only a few of them.
        pooled = hidden.new_zeros(clips, frames // _POOL_SIZE, stock.config.encoder_layers, width)
        for number, layer in enumerate(stock.layers):
            hidden = layer(hidden, None)
            pooled[:, :, number] = hidden.unflatten(1, (-1, _POOL_SIZE)).mean(2)
        return pooled.flatten(2)


class WhisperLayers(Whisper):
    lora_targets = ("query", "value")  # in the TLTR, which is the part that is trained

    def __init__(self, spec: ModelSpec) -> None:
        source = source_of(spec, "encoder")
        config = source.config()
        if config.model_type != "whisper":
            raise LowresError(f"{source.name} is a `{config.model_type}` model", key=source.key, fix="use a Whisper")
        super().__init__(source, config, spec)
        self._times = min(_FRAMES, config.max_source_positions) // _POOL_SIZE
        self.features_shape = [config.encoder_layers, self._times, config.d_model]
        self.width = config.encoder_layers * config.d_model
        self.max_samples = self._times * _POOL_SIZE * SAMPLES_PER_FRAME

    def frames(self, samples: int) -> int:
        return self._times

    def features(self, waves: Sequence[np.ndarray]) -> Tensor:
        """Compute the mels and pad them with zeros. Whisper itself pads the audio instead."""
        batch = self.dummy_features(len(waves), 0)
        for row, wave in zip(batch, waves, strict=True):
            mels = self.mels(wave, max(len(wave), _FFT_SAMPLES))
            row[:, : mels.shape[1]] = mels
        return batch

    def dummy_features(self, count: int, samples: int) -> Tensor:
        return torch.zeros(count, self.config.num_mel_bins, self._times * _POOL_SIZE * MELS_PER_FRAME)

    def build(self, dtype: torch.dtype, *, weights: bool) -> nn.Module:
        whole = super().build(dtype, weights=weights)
        assert isinstance(whole, WhisperFrames)
        return PooledLayers(whole.stock)


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    split = (states.unflatten(2, (heads, -1)).transpose(1, 2) for states in (query, key, value))
    return scaled_dot_product_attention(*split).transpose(1, 2).flatten(2)


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.value, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.out(attend(self.query(hidden), self.key(hidden), self.value(hidden), self.heads))


class _Block(GradientCheckpointingLayer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attn_ln, self.attn = nn.LayerNorm(width), _Attention(width, heads)
        self.mlp_ln = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attn(self.attn_ln(hidden))
        return hidden + self.mlp(self.mlp_ln(hidden))


class Tltr(nn.Module):
    def __init__(self, layers: int, times: int, width: int) -> None:
        super().__init__()
        self._shape = times, layers, width
        self.time_tr, self.layer_tr = _Block(width, 1), _Block(width, 8)

    def forward(self, frames: Tensor) -> Tensor:
        """Map (clips x times, layers x width) to (clips x times, width)."""
        times, layers, width = self._shape
        by_layer = frames.view(-1, times, layers, width).transpose(1, 2).reshape(-1, times, width)
        by_time = self.time_tr(by_layer).view(-1, layers, times, width).transpose(1, 2).reshape(-1, layers, width)
        return self.layer_tr(by_time).mean(1)
