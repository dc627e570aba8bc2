"""What the disk caches of a frozen module's outputs share: an entry for each clip, of (frames, width) values."""

import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowres.data.audio import Clip
from lowres.data.batching import Sizes
from lowres.data.examples import clips_of
from lowres.data.index import Example
from lowres.data.shards import Shards
from lowres.errors import LowresError
from lowres.files.checksums import file_checksum
from lowres.files.stamps import digest, short_id, stamp_id
from lowres.tasks.protocol import MainThreadOnlyError


class ClipCache(ABC):
    """The part of the `Cache` protocol that does not depend on the module. A task's first size is a clip's samples."""

    def __init__(self, stored_dtype: torch.dtype, max_samples: int | None = None) -> None:
        self._stored_dtype, self._max_samples = stored_dtype, max_samples or math.inf
        self._checksum = cache(_checksum)
        self._cpu_module: nn.Module | None = None

    @property
    @abstractmethod
    def shards(self) -> Shards: ...

    @abstractmethod
    def shape(self, samples: int) -> tuple[int, int]:
        """Return the frames and the width of the output for a clip of this many samples at 16 kHz."""

    @abstractmethod
    def read(self, entry: Clip) -> Any: ...

    @abstractmethod
    def collate(self, read: Sequence[Any]) -> Any: ...

    @abstractmethod
    def encode(self, module: nn.Module, inputs: Any) -> Tensor: ...

    @abstractmethod
    def _build_on_cpu(self) -> nn.Module:
        """Build the module in fp32, the only fast dtype on most CPUs."""

    def entries(self, examples: Iterable[Example]) -> list[Clip]:
        # Whisper is also evaluated on recordings that are longer than its window.
        clips = (clip for example in examples for clip in clips_of(example))
        return list(dict.fromkeys(clip for clip in clips if clip.samples <= self._max_samples))

    def key(self, entry: Clip) -> str:
        stamp = stamp_id(path := Path(entry.path))
        content = entry.content if stamp == entry.stamp else self._checksum(path, stamp)
        return digest([content, entry.samples, *entry.within_file])

    def count_bytes(self, entry: Clip) -> int:
        return self.dummy_bytes((entry.samples,))

    def dummy_bytes(self, sizes: Sizes) -> int:
        return math.prod(self.shape(sizes[0])) * self._stored_dtype.itemsize

    def put(self, key: str, entry: Clip, result: Tensor) -> None:
        if key == self.key(entry):  # or else the file changed as it was read
            self.shards.put(key, self._unpadded(entry, result).view(torch.uint8).numpy())

    def frames(self, clip: Clip) -> Tensor:
        """Return a clip's output from the cache. If it is missing, it is computed again."""
        key = self.key(clip)
        stored = self.shards.get(key)
        if stored is not None:
            return torch.from_numpy(stored).view(self._stored_dtype)
        _require_main_thread()  # it also writes to the shards
        read = self.read(clip)
        print(f"{clip.path} or its cached frames changed, so it is encoded again", file=sys.stderr)
        result = self.computed(clip, read)
        with suppress(LowresError):  # on a full disk, it is only encoded again when it is next used
            self.put(key, clip, result)
        return result

    def computed(self, clip: Clip, read: Any) -> Tensor:
        """Compute a clip's output without the cache. That is done on the CPU, since the device is full by now."""
        if self._cpu_module is None:
            _require_main_thread()  # loading a model changes settings that every thread shares
            with torch.random.fork_rng(devices=[]):
                self._cpu_module = self._build_on_cpu()
        return self._unpadded(clip, self.encode(self._cpu_module, self.collate([read]))[0])

    def _unpadded(self, clip: Clip, result: Tensor) -> Tensor:
        # The frames are copied, or the shard would keep the whole batch in memory until it is written.
        return result[: self.shape(clip.samples)[0]].clone(memory_format=torch.contiguous_format)


def _require_main_thread() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise MainThreadOnlyError


def _checksum(path: Path, stamp: int) -> int:
    """Read a file that was touched after its check. If it cannot be read, its stamp gives a key that has no entry."""
    try:
        return short_id(file_checksum(path))
    except OSError:
        return stamp
