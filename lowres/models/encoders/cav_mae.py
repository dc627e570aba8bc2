"""LTU's encoder: CAV-MAE's audio branch on a Kaldi-style fbank. Tensors have the names that LTU's checkpoints use."""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from transformers import audio_utils
from transformers.modeling_layers import GradientCheckpointingLayer

from lowres.data.audio import SAMPLE_RATE
from lowres.engines.base import GATHER_WHOLE
from lowres.models.encoders.base import EncoderFamily
from lowres.models.encoders.ltu_as import attend

_BINS, _FRAMES, _PATCH, _WIDTH, _HEADS, _TOKENS = 128, 1024, 16, 768, 12, 32
_WINDOW, _HOP, _FFT = 400, 160, 512
_MEAN, _DEVIATION = -5.081, 4.4849
_OUTPUT_DIVISOR = 50


@cache
def _mel_filters() -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # with so many filters, one is empty
        return audio_utils.mel_filter_bank(
            _FFT // 2 + 1, _BINS, 20, SAMPLE_RATE / 2, SAMPLE_RATE, mel_scale="kaldi", triangularize_in_mel_space=True
        )


def fbank(wave: np.ndarray) -> np.ndarray:
    """Compute the log-mel filterbank of a waveform, as (bins, frames)."""
    return audio_utils.spectrogram(
        np.pad(wave - wave.mean(), (0, max(0, _WINDOW - len(wave)))),
        audio_utils.window_function(_WINDOW, "hann", periodic=False),
        frame_length=_WINDOW,
        hop_length=_HOP,
        fft_length=_FFT,
        power=2.0,
        center=False,
        preemphasis=0.97,
        remove_dc_offset=True,
        mel_filters=_mel_filters(),
        mel_floor=float(np.finfo(np.float32).eps),
        log_mel="log",
    )


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.qkv(hidden).chunk(3, dim=2)
        return self.proj(attend(query, key, value, _HEADS))


class _Block(GradientCheckpointingLayer):
    def __init__(self, norm_suffix: str) -> None:
        """Create all three pairs of norms that checkpoints hold. The block uses the pair with this suffix."""
        super().__init__()
        self._used = norm_suffix
        for name in ("norm1", "norm1_a", "norm1_v", "norm2", "norm2_a", "norm2_v"):
            self.add_module(name, nn.LayerNorm(_WIDTH))
        self.attn = _Attention()
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(_WIDTH, 4 * _WIDTH), act=nn.GELU(), fc2=nn.Linear(4 * _WIDTH, _WIDTH))
        )

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attn(self.get_submodule(f"norm1{self._used}")(hidden))
        return hidden + self.mlp(self.get_submodule(f"norm2{self._used}")(hidden))


class _CavMae(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patch_embed_a = nn.Sequential(OrderedDict(proj=nn.Conv2d(1, _WIDTH, _PATCH, _PATCH)))
        self.pos_embed_a = nn.Parameter(0.02 * torch.randn(1, _BINS * _FRAMES // _PATCH**2, _WIDTH))
        self.modality_a = nn.Parameter(torch.zeros(1, 1, _WIDTH))
        self.blocks_a = nn.ModuleList(_Block("") for _ in range(11))
        self.blocks_u = nn.ModuleList([_Block("_a")])
        self.norm_a = nn.LayerNorm(_WIDTH)
        setattr(self, GATHER_WHOLE, True)

    def forward(self, features: Tensor, samples: Sequence[int]) -> Tensor:
        patches = self.patch_embed_a(features[:, None].to(self.pos_embed_a.dtype))
        hidden = patches.flatten(2).transpose(1, 2) + self.pos_embed_a + self.modality_a
        for block in (*self.blocks_a, *self.blocks_u):
            hidden = block(hidden)
        # Average over all frequencies, and over pairs of time steps.
        return self.norm_a(hidden).unflatten(1, (_BINS // _PATCH, _TOKENS, -1)).mean((1, 3)) / _OUTPUT_DIVISOR


class CavMae(EncoderFamily):
    lora_targets = ("qkv",)
    width = _WIDTH
    max_samples = (_FRAMES - 1) * _HOP + _WINDOW

    def frames(self, samples: int) -> int:
        return _TOKENS

    def features(self, waves: Sequence[np.ndarray]) -> Tensor:
        batch = self.dummy_features(len(waves), 0)
        for row, wave in zip(batch, waves, strict=True):
            values = torch.from_numpy(fbank(wave))
            row[:, : values.shape[1]] = values
        return (batch - _MEAN) / _DEVIATION

    def dummy_features(self, count: int, samples: int) -> Tensor:
        return torch.zeros(count, _BINS, _FRAMES)

    def build(self, dtype: torch.dtype, *, weights: bool) -> nn.Module:
        """Build the encoder with random weights. Trained ones come only from `init_from`."""
        return _CavMae().to(dtype)
