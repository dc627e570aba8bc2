"""A disk cache of the frozen encoder's frames for each clip, shared by rows, epochs, stages and runs."""

import math
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lowres.config.settings import Dtype
from lowres.config.stage import WHISPER_KEYS
from lowres.data.audio import Clip, read_clip
from lowres.data.batching import Sizes
from lowres.data.examples import clips_of
from lowres.data.index import Example
from lowres.data.shards import Shards
from lowres.device.cuda import send
from lowres.device.precision import TORCH_DTYPES, autocast
from lowres.errors import LowresError
from lowres.files import locations
from lowres.files.checksums import file_checksum
from lowres.files.stamps import digest, short_id, stamp_id
from lowres.models.batches import Clips
from lowres.models.builders import Builder
from lowres.run.base_models import model_identity
from lowres.tasks.protocol import MainThreadOnlyError

# Keys of `model` that do not change the encoder's output, or that `about` holds. Any other is part of the cache key.
_NOT_IN_THE_KEY = {"llm", "projector", "system_prompt", "trust_remote_code", "pretrained", "encoder"}
_NOT_IN_THE_KEY |= {"architecture", "encoder_window", "new_tokens", *WHISPER_KEYS}


class EncoderCache:
    def __init__(self, builder: Builder, dtype: Dtype, *, window: str) -> None:
        """`window` names how the builder's encoder pads a clip, and which of its frames are kept."""
        self._window = window
        self._builder = builder
        self._dtype = dtype
        self._checksum = cache(_checksum)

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

    def entries(self, examples: Iterable[Example]) -> list[Clip]:
        # Whisper is also evaluated on recordings that are longer than its window.
        limit = self._builder.encoder.max_samples or math.inf
        return list(dict.fromkeys(clip for example in examples for clip in clips_of(example) if clip.samples <= limit))

    def key(self, entry: Clip) -> str:
        stamp = stamp_id(path := Path(entry.path))
        content = entry.content if stamp == entry.stamp else self._checksum(path, stamp)
        return digest([content, entry.samples, *entry.within_file])

    def count_bytes(self, entry: Clip) -> int:
        return self.dummy_bytes((entry.samples,))

    def dummy_bytes(self, sizes: Sizes) -> int:
        encoder = self._builder.encoder
        return encoder.frames(sizes[0]) * encoder.width * TORCH_DTYPES[self._dtype].itemsize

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

    def put(self, key: str, entry: Clip, result: Tensor) -> None:
        if key == self.key(entry):  # or else the file changed as it was read
            self.shards.put(key, self._unpadded(entry, result).view(torch.uint8).numpy())

    def frames(self, clip: Clip) -> Tensor:
        key = self.key(clip)
        stored = self.shards.get(key)
        if stored is not None:
            return torch.from_numpy(stored).view(TORCH_DTYPES[self._dtype])
        # Loading a model changes settings that every thread shares.
        if threading.current_thread() is not threading.main_thread():
            raise MainThreadOnlyError
        inputs = self.collate([self.read(clip)])
        print(f"{clip.path} or its cached frames changed, so it is encoded again", file=sys.stderr)
        result = self.encode(self._cpu_encoder, inputs)[0]
        with suppress(LowresError):  # on a full disk, it is only encoded again when it is next used
            self.put(key, clip, result)
        return self._unpadded(clip, result)

    def _unpadded(self, clip: Clip, result: Tensor) -> Tensor:
        # The frames are copied, or the shard would keep the whole batch in memory until it is written.
        return result[: self._builder.encoder.frames(clip.samples)].clone(memory_format=torch.contiguous_format)

    @cached_property
    def _cpu_encoder(self) -> nn.Module:
        """The encoder on the CPU, since the device is full by now. It uses fp32, the only fast dtype on most CPUs."""
        with torch.random.fork_rng(devices=[]):
            return self._builder.build_frozen(torch.float32, torch.device("cpu"))


def _checksum(path: Path, stamp: int) -> int:
    """Read a file that was touched after its check. If it cannot be read, its stamp gives a key that has no entry."""
    try:
        return short_id(file_checksum(path))
    except OSError:
        return stamp
