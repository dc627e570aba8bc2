"""The cache of a front end: a frozen module, such as a codec, whose outputs are the same for every profile.

It runs in fp32, one clip at a time, and is never part of the trained model. Without the cache, it runs on the CPU.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lowres.config.settings import Settings
from lowres.data.audio import Clip, read_clip, samples_at
from lowres.data.batching import Sizes
from lowres.data.shards import Shards
from lowres.device.cuda import send
from lowres.engines.zero.deepspeed_internals import loading_whole
from lowres.files import locations
from lowres.files.locations import shown
from lowres.files.stamps import digest
from lowres.tasks.clip_cache import ClipCache


class FrontEndSpec(NamedTuple):
    name: str  # for `lowres cache`
    identity: Callable[[], Any]  # JSON that changes whenever the outputs would
    build: Callable[[torch.device], nn.Module]  # the module maps a clip's (samples,) to (frames, width)
    sample_rate: int
    shape: Callable[[int], tuple[int, int]]  # of the output, given the samples at `sample_rate`
    dtype: torch.dtype = torch.float32  # in which the output is stored
    samples: Callable[[Sizes], int] = itemgetter(0)  # at 16 kHz, in the clip of an example of these sizes


class Wave(NamedTuple):
    samples: Any  # an array, and a tensor once it is collated
    path: str = ""


@contextmanager
def naming_clip(path: str | None) -> Iterator[None]:
    """Add the clip's name to any exception, since a front end knows only its samples."""
    try:
        yield
    except Exception as error:
        if path:
            error.add_note(f"for the clip {shown(Path(path))}")
        raise


class FrontEndCache(ClipCache):
    is_part_of_model = False

    def __init__(self, spec: FrontEndSpec) -> None:
        super().__init__(spec.dtype)
        self._spec = spec
        self._device = torch.device("cpu")  # of the module that fills the cache, which may have no weights to tell it

    def if_enabled(self, settings: Settings) -> "FrontEndCache | None":
        """The task's `TaskOptions.cache`."""
        return self if settings.encoder_cache else None

    def output(self, clip: Clip, settings: Settings) -> Tensor:
        return self.frames(clip) if settings.encoder_cache else self.computed(clip, self.read(clip))

    @cached_property
    def shards(self) -> Shards:
        return self._open(self._spec.identity())

    def _open(self, identity: Any) -> Shards:
        spec = self._spec
        about = {"encoder": spec.name, "dtype": "fp32", "window": f"{spec.sample_rate} Hz"}
        shards = Shards(locations.encoder_cache() / digest([about["window"], identity]), about)
        shards.refresh()
        return shards

    def shape(self, samples: int) -> tuple[int, int]:
        return self._spec.shape(samples_at(samples, self._spec.sample_rate))

    def count_bytes(self, entry: Clip) -> int:
        return math.prod(self.shape(entry.samples)) * self._spec.dtype.itemsize

    def dummy_bytes(self, sizes: Sizes) -> int:
        return self.count_bytes(Clip("", self._spec.samples(sizes)))

    def build(self, device: torch.device) -> nn.Module:
        self._device = self._device if device.type == "meta" else device
        return self._build(device)

    def _build(self, device: torch.device) -> nn.Module:
        with loading_whole():
            return self._spec.build(device).requires_grad_(False).eval().to(device)

    def _build_on_cpu(self) -> nn.Module:
        return self._build(torch.device("cpu"))

    def read(self, entry: Clip) -> Wave:
        return Wave(read_clip(entry, self._spec.sample_rate), entry.path)

    def collate(self, read: Sequence[Wave]) -> list[Wave]:
        return [Wave(torch.tensor(samples), path) for samples, path in read]

    def dummy_inputs(self, sizes: Sizes, count: int) -> list[Wave]:
        samples = samples_at(self._spec.samples(sizes), self._spec.sample_rate)
        return [Wave(torch.zeros(samples)) for _ in range(count)]

    def compute(self, module: nn.Module, inputs: list[Wave]) -> Tensor:
        outputs = []
        for samples, path in inputs:
            with naming_clip(path), torch.autocast("cpu" if samples.is_meta else samples.device.type, enabled=False):
                outputs.append(module(samples).to(self._spec.dtype))
        return pad_sequence(outputs, batch_first=True)

    def encode(self, module: nn.Module, inputs: list[Wave]) -> Tensor:
        with torch.no_grad():
            return self.compute(module, inputs if module is self._cpu_module else send(inputs, self._device))
