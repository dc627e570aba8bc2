"""What a model that makes audio needs from a codec."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, PreTrainedConfig

from lowres.engines.zero.deepspeed_internals import loading_whole
from lowres.errors import LowresError
from lowres.models.pretrained import Pretrained


class Codec(ABC):
    """One kind of codec. It codes a clip as frames, each of which has one code from every codebook."""

    model_types: ClassVar[tuple[str, ...]]
    default_codebooks: ClassVar[int]
    sample_rate: int
    frame_samples: int  # at `sample_rate`
    codebook_size: int
    codebooks: int  # how many are used

    def __init__(self, source: Pretrained, config: PreTrainedConfig, codebooks: int | None, allowed: range) -> None:
        self.source, self.config = source, config
        self.codebooks = codebooks or min(self.default_codebooks, allowed[-1])
        if self.codebooks not in allowed:
            problem = f"{source.name} cannot code with {self.codebooks} codebooks"
            raise LowresError(problem, key="model.codebooks", fix=f"use {allowed[0]} to {allowed[-1]}")

    @abstractmethod
    def encode(self, stock: Any, wave: Tensor) -> Tensor:
        """Turn a whole number of frames of samples into (frames, codebooks) codes."""

    @abstractmethod
    def decode(self, stock: Any, codes: Tensor) -> Tensor:
        """Turn (frames, codebooks) codes into samples."""

    def load(self, device: torch.device) -> Any:
        """Load the stock model in fp32. For `meta`, no weights are read; for any other device, it is on the CPU."""
        if device.type == "meta":
            with device:
                return AutoModel.from_config(self.config, dtype=torch.float32)
        with loading_whole(), torch.random.fork_rng(devices=[]):
            return self.source.model(AutoModel, self.config, torch.float32)

    def build_encoder(self, device: torch.device) -> nn.Module:
        return _Encoder(self, self.load(device))

    def shape(self, samples: int) -> tuple[int, int]:
        """Return the shape of the codes for this many samples at `sample_rate`."""
        return -(-samples // self.frame_samples), self.codebooks


class _Encoder(nn.Module):
    def __init__(self, codec: Codec, stock: nn.Module) -> None:
        super().__init__()
        self._codec, self.stock = codec, stock

    def forward(self, wave: Tensor) -> Tensor:
        return self._codec.encode(self.stock, functional.pad(wave, (0, -len(wave) % self._codec.frame_samples)))
