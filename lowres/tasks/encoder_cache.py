"""A disk cache of the frozen encoder's frames for each clip, shared by rows, epochs, stages and runs."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from lowres.config.settings import Dtype
from lowres.config.stage import WHISPER_KEYS
from lowres.data.audio import Clip, read_clip
from lowres.data.batching import Sizes
from lowres.data.shards import Shards
from lowres.device.cuda import send
from lowres.device.precision import TORCH_DTYPES, autocast
from lowres.files import locations
from lowres.files.stamps import digest
from lowres.models.batches import Clips
from lowres.models.builders import Builder
from lowres.run.base_models import model_identity
from lowres.tasks.clip_cache import ClipCache

# Keys of `model` that do not change the encoder's output, or that `about` holds. Any other is part of the cache key.
_NOT_IN_THE_KEY = {"llm", "projector", "system_prompt", "trust_remote_code", "pretrained", "encoder"}
_NOT_IN_THE_KEY |= {"architecture", "encoder_window", "new_tokens", *WHISPER_KEYS}


class EncoderCache(ClipCache):
    is_part_of_model = True

    def __init__(self, builder: Builder, dtype: Dtype, *, window: str) -> None:
        """`window` names how the builder's encoder pads a clip, and which of its frames are kept."""
        super().__init__(TORCH_DTYPES[dtype], builder.encoder.max_samples)
        self._window = window
        self._builder = builder
        self._dtype = dtype

    @cached_property
    def shards(self) -> Shards:
        spec = self._builder.spec
        name = spec.pretrained or spec.sources["encoder"]
        about = {"dtype": self._dtype, "window": self._window}
        others = spec.model_dump(exclude=_NOT_IN_THE_KEY, exclude_defaults=True)
        key = digest([about, model_identity(name), *others.items()])
        shards = Shards(locations.encoder_cache() / key, {"encoder": name} | about)
        shards.refresh()
        return shards

    def shape(self, samples: int) -> tuple[int, int]:
        return self._builder.encoder.frames(samples), self._builder.encoder.width

    def build(self, device: torch.device) -> nn.Module:
        return self._builder.build_frozen(TORCH_DTYPES[self._dtype], device).to(device)

    def read(self, entry: Clip) -> np.ndarray:
        return read_clip(entry)

    def collate(self, read: Sequence[np.ndarray]) -> Clips:
        return Clips.of_waves(self._builder.encoder, read)

    def dummy_inputs(self, sizes: Sizes, count: int) -> Clips:
        return Clips.dummy(self._builder.encoder, count, sizes[0])

    def compute(self, module: nn.Module, inputs: Clips) -> Tensor:
        return module(inputs.values, inputs.samples).to(TORCH_DTYPES[self._dtype])

    def encode(self, module: nn.Module, inputs: Clips) -> Tensor:
        weight = next(module.parameters())
        with torch.no_grad(), autocast(weight.device, "fp32" if weight.dtype == torch.float32 else self._dtype):
            return self.compute(module, send(inputs, weight.device))

    def _build_on_cpu(self) -> nn.Module:
        return self._builder.build_frozen(torch.float32, torch.device("cpu"))
