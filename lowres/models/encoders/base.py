"""What the composed model needs from a family of encoders."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lowres.models.loading_rules import is_skipped
from lowres.models.pretrained import Pretrained

# Whisper's sinusoidal position table, and a vector that only SpecAugment would use.
NEVER_TRAINED = ("embed_positions.weight", "masked_spec_embed")


class EncoderFamily(ABC):
    """One kind of audio encoder: its input features, its sizes and its module. Only `build` needs weights.

    The module that `build` returns maps (features, samples) to (batch, frames, width). A clip's frames must not
    depend on the other clips of its batch, or the micro-batch size would change what is learnt.
    """

    model_types: ClassVar[tuple[str, ...]] = ()
    lora_targets: ClassVar[tuple[str, ...]] = ("q_proj", "v_proj")
    has_spectrogram: ClassVar[bool] = True  # a clip's features are (bins, frames), with 100 frames a second
    width: int
    max_samples: int | None = None
    features_shape: list[int] | None = None  # the shape of the arrays that `data.features` may name

    @abstractmethod
    def frames(self, samples: int) -> int:
        """Return the number of encoder frames for a clip of this length."""

    @abstractmethod
    def features(self, waves: Sequence[np.ndarray]) -> Tensor:
        """Compute the module's input for these waveforms, as a padded batch."""

    @abstractmethod
    def dummy_features(self, count: int, samples: int) -> Tensor:
        """Return zeros in the shape that `features` would give. Needs only config.json."""

    @abstractmethod
    def build(self, dtype: torch.dtype, *, weights: bool) -> nn.Module: ...


class PretrainedEncoder(EncoderFamily):
    PATH = "model"  # where `stored_model` is in the model that its files hold

    def __init__(self, source: Pretrained, config: PreTrainedConfig) -> None:
        source.require_loadable()
        self.source = source
        self.config: Any = config
        # Dropout, LayerDrop and SpecAugment are turned off: they would vary with the rank and the micro-batch.
        noise = [name for name in vars(config) if name.endswith(("dropout", "layerdrop"))]
        config.update(dict.fromkeys(noise, 0.0) | {"apply_spec_augment": False})

    def stored_model(self) -> nn.Module:
        """Build, without weights, all that the encoder's files hold."""
        return self.build(torch.float32, weights=False)

    def stored_bytes(self) -> int:
        """Estimate the bytes that `stored_model` takes in its files, from its config."""
        with torch.device("meta"):
            model = self.stored_model()
        skipped = self.source.nf4.skipped if self.source.nf4 else ()
        linear = {name: it for name, it in model.named_modules(prefix=self.PATH) if isinstance(it, nn.Linear)}
        in_nf4 = (it for name, it in linear.items() if not is_skipped(name.replace(".stock.", "."), skipped))
        return self.source.stored_bytes(model, in_nf4)
