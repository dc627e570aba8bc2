"""w2v-BERT 2.0: a conformer over pairs of filter bank frames, and perhaps an adapter that shortens its output."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoFeatureExtractor, AutoModel, PreTrainedConfig

from lowres.config.stage import ModelSpec
from lowres.data.audio import SAMPLE_RATE
from lowres.device.cuda import send
from lowres.errors import LowresError
from lowres.models.encoders.base import PretrainedEncoder
from lowres.models.pretrained import Pretrained

_WINDOW, _HOP = 400, 160  # of a mel frame, in samples
_PAIR = 2


def _mels(samples: int) -> int:
    return 1 + (samples - _WINDOW) // _HOP


def _pairs(samples: int) -> int:
    """The feature extractor pads an odd frame to a pair, which the model outputs but does not attend to."""
    return -(-_mels(samples) // _PAIR)


def _shortened(length: int, config: Any, padding: int) -> int:
    return (length + 2 * padding - config.adapter_kernel_size) // config.adapter_stride + 1


def _is_within(lengths: Sequence[int], hidden: Tensor) -> Tensor:
    return torch.arange(hidden.shape[1], device=hidden.device) < send(torch.tensor(lengths), hidden.device)[:, None]


class W2vBertFrames(nn.Module):
    """Runs the stock layers on a batch, and gives each clip the frames that the stock model gives it alone.

    The stock forward() lets the adapter's convolutions read a batch's padding, and synchronizes the device.
    """

    def __init__(self, stock: Any, min_samples: int) -> None:
        super().__init__()
        self.stock = stock
        self._min_samples = min_samples

    def forward(self, features: Tensor, samples: Sequence[int]) -> Tensor:
        stock, samples = self.stock, [max(count, self._min_samples) for count in samples]
        lengths, heard = [_pairs(count) for count in samples], [_mels(count) // _PAIR for count in samples]
        pairs = features[..., : _PAIR * max(lengths)].transpose(1, 2).reshape(len(features), max(lengths), -1)
        hidden, _ = stock.feature_projection(pairs.to(stock.dtype))
        mask = _is_within(heard, hidden)
        hidden = hidden.masked_fill(~mask[..., None], 0)
        positions = stock.encoder.embed_positions and stock.encoder.embed_positions(hidden)
        for layer in stock.encoder.layers:
            hidden = layer(hidden, mask[:, None, None], positions, mask)
        if stock.intermediate_ffn:
            hidden = hidden + stock.intermediate_ffn(hidden) / 2
        return self._adapted(hidden, lengths, heard) if stock.adapter else hidden

    def _adapted(self, hidden: Tensor, lengths: list[int], heard: list[int]) -> Tensor:
        adapter, config = self.stock.adapter, self.stock.config
        if adapter.proj:
            hidden = adapter.proj_layer_norm(adapter.proj(hidden))
        for layer in adapter.layers:
            padding = ~_is_within(lengths, hidden)[..., None]
            residual, hidden = (
                layer.activation(convolution(norm(hidden).masked_fill(padding, 0).transpose(1, 2))).transpose(1, 2)
                for norm, convolution in (
                    (layer.residual_layer_norm, layer.residual_conv),
                    (layer.self_attn_layer_norm, layer.self_attn_conv),
                )
            )
            # The stock layer pads by half its stride, and counts its mask as if it padded by half its kernel.
            lengths = [_shortened(count, config, config.adapter_stride // 2) for count in lengths]
            heard = [_shortened(count, config, config.adapter_kernel_size // 2) for count in heard]
            mask = _is_within(list(map(min, heard, lengths)), hidden)
            hidden = residual + layer.self_attn(hidden, mask[:, None, None])[0]
            hidden = hidden + layer.ffn(layer.ffn_layer_norm(hidden))
        return hidden


class W2vBert(PretrainedEncoder):
    model_types = ("wav2vec2-bert",)
    lora_targets = ("linear_q", "linear_v")

    def __init__(self, source: Pretrained, config: PreTrainedConfig, spec: ModelSpec) -> None:
        super().__init__(source, config)
        self.width = config.output_hidden_size if config.add_adapter else config.hidden_size
        self._bins = config.feature_projection_input_dim // _PAIR
        # A shorter clip is padded with silence: one mel frame has no variance to normalize by.
        self._min_samples = _WINDOW + _HOP
        while self.frames(0) < 1:
            self._min_samples += _HOP

    def frames(self, samples: int) -> int:
        length, config = _pairs(max(samples, self._min_samples)), self.config
        for _ in range(config.num_adapter_layers if config.add_adapter else 0):
            length = length and max(0, _shortened(length, config, config.adapter_stride // 2))
        return length

    def features(self, waves: Sequence[np.ndarray]) -> Tensor:
        """Return the mel frames unpaired, as (clips, bins, frames), which is how SpecAugment masks them."""
        batch = self.dummy_features(len(waves), max(map(len, waves)))
        for row, wave in zip(batch, waves, strict=True):
            padded = np.pad(wave, (0, max(0, self._min_samples - len(wave))))
            pairs = self._extractor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features[0]
            row[:, : _PAIR * len(pairs)] = pairs.reshape(-1, self._bins).t()
        return batch

    def dummy_features(self, count: int, samples: int) -> Tensor:
        # SpecAugment takes a clip to have a frame for each hop, which is one or two more than it has.
        return torch.zeros(count, self._bins, max(samples, self._min_samples) // _HOP)

    def build(self, dtype: torch.dtype, *, weights: bool) -> nn.Module:
        if weights:
            # Fine-tuned models drop this vector, which only masks frames in training.
            stock = self.source.model(AutoModel, self.config, dtype, unused=("masked_spec_embed",))
        else:
            stock = AutoModel.from_config(self.config, dtype=dtype)
        return W2vBertFrames(stock, self._min_samples)

    @cached_property
    def _extractor(self) -> Any:
        extractor = self.source.load(AutoFeatureExtractor, "preprocessor_config.json")
        needed = {"num_mel_bins": self._bins, "stride": _PAIR, "sampling_rate": SAMPLE_RATE, "padding_side": "right"}
        for name, value in needed.items():
            if (found := getattr(extractor, name, None)) != value:
                raise LowresError(
                    f"the feature extractor of {self.source.name} has `{name}: {found}`, and the model needs {value}",
                    key=self.source.key,
                    fix="use the preprocessor_config.json of facebook/w2v-bert-2.0",
                )
        return extractor
