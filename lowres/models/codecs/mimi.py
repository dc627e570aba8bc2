"""Kyutai's Mimi: 24 kHz, and 12.5 frames a second."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.mimi.modeling_mimi import MimiConv1d

from lowres.models.codecs.base import Codec
from lowres.models.pretrained import Pretrained


class Mimi(Codec):
    model_types = ("mimi",)
    default_codebooks = 8  # as in Moshi, which it was made for

    def __init__(self, source: Pretrained, config: Any, codebooks: int | None) -> None:
        super().__init__(source, config, codebooks, range(config.num_semantic_quantizers, config.num_quantizers + 1))
        self.sample_rate, self.codebook_size = config.sampling_rate, config.codebook_size
        self.frame_samples = round(config.sampling_rate / config.frame_rate)

    def load(self, device: torch.device) -> Any:
        stock = super().load(device)
        # These buffers are sizes. On a GPU each use would wait for the device, and on `meta` they have no values.
        for layer in (it for it in stock.modules() if isinstance(it, MimiConv1d)):
            stride, span = layer.conv.stride[0], (layer.conv.kernel_size[0] - 1) * layer.conv.dilation[0] + 1
            for name, size in (("stride", stride), ("kernel_size", span), ("padding_total", span - stride)):
                delattr(layer, name)
                setattr(layer, name, torch.tensor(size, device="cpu"))
        return stock

    def encode(self, stock: Any, wave: Tensor) -> Tensor:
        return stock.encode(wave[None, None], num_quantizers=self.codebooks).audio_codes[0].T

    def decode(self, stock: Any, codes: Tensor) -> Tensor:
        return stock.decode(codes.T[None]).audio_values[0, 0]
