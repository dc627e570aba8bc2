"""The audio encoders of native models, which transformers calls towers."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoFeatureExtractor, PreTrainedConfig
from transformers.initialization import no_init_weights
from transformers.modeling_layers import GradientCheckpointingLayer

from lowres.engines.base import GATHER_WHOLE
from lowres.models.encoders.base import PretrainedEncoder
from lowres.models.families.stock_parts import load_part
from lowres.models.pretrained import Pretrained

HOP = 160  # samples from one mel frame to the next


def halved(length: int) -> int:
    return -(-length // 2)


class _ClipByClip(nn.Module):
    def __init__(self, stock: nn.Module, encode: Callable[[Any, Tensor, int], Tensor]) -> None:
        super().__init__()
        self.stock = stock
        self._encode = encode
        setattr(self, GATHER_WHOLE, True)

    def forward(self, features: Tensor, samples: Sequence[int]) -> Tensor:
        clips = zip(features.to(next(self.stock.parameters()).dtype), samples, strict=True)
        return pad_sequence([self._encode(self.stock, mels, count) for mels, count in clips], batch_first=True)


class _Layer(GradientCheckpointingLayer):
    """Lets a layer that is a plain module be checkpointed and streamed."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.base_layer = stock  # `by_stored_name` leaves this name out

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.base_layer(*args, **kwargs)


class Tower(PretrainedEncoder):
    """A native model's audio encoder."""

    PATH = "model.audio_tower"  # in the stock model
    config_name: ClassVar[str] = "audio_config"
    layers_name: ClassVar[str] = "layers"

    def __init__(self, source: Pretrained, config: PreTrainedConfig) -> None:
        super().__init__(source, config)
        self.width = config.hidden_size

    @abstractmethod
    def stock(self) -> nn.Module: ...

    @abstractmethod
    def mel_frames(self, samples: int) -> int:
        """Return the number of mel frames that `encode` reads."""

    @abstractmethod
    def mels(self, wave: np.ndarray) -> Tensor:
        """Compute a clip's features, as (bins, frames)."""

    @abstractmethod
    def encode(self, stock: Any, mels: Tensor, samples: int) -> Tensor:
        """Encode one clip to (frames, width). `mels` may be padded."""

    @property
    def mel_bins(self) -> int:
        return self.config.num_mel_bins

    @cached_property
    def extractor(self) -> Any:
        return self.source.load(AutoFeatureExtractor, "preprocessor_config.json")

    def features(self, waves: Sequence[np.ndarray]) -> Tensor:
        batch = self.dummy_features(len(waves), max(map(len, waves)))
        for row, wave in zip(batch, waves, strict=True):
            length = self.mel_frames(len(wave))
            row[:, :length] = self.mels(wave)[:, :length]
        return batch

    def dummy_features(self, count: int, samples: int) -> Tensor:
        return torch.zeros(count, self.mel_bins, self.mel_frames(samples))

    def build(self, dtype: torch.dtype, *, weights: bool) -> nn.Module:
        with no_init_weights():
            stock = self.stock()
        for tensor in stock.state_dict(keep_vars=True).values():
            if tensor.is_floating_point():
                tensor.data = torch.empty_like(tensor, dtype=dtype)
        if weights:
            load_part(stock, self.source, self.PATH)
        layers: Any = stock.get_submodule(self.layers_name)
        for at, layer in enumerate(layers):
            layers[at] = layer if isinstance(layer, GradientCheckpointingLayer) else _Layer(layer)
        return _ClipByClip(stock, self.encode)
