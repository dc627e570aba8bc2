"""Build a user's `lowres.FrontEnd`, and cache its features under a key that changes whenever they would."""

import hashlib
import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowres.data.audio import SAMPLE_RATE, samples_at
from lowres.data.batching import Sizes
from lowres.data.shards import Shards
from lowres.errors import LowresError
from lowres.files.checksums import file_checksum
from lowres.files.stamps import digest
from lowres.tasks.front_end_cache import FrontEndCache, FrontEndSpec, Wave
from lowres.tasks.user.base import FrontEnd, shape_of

_PROBE, _PROBE_SECONDS = "probe", 2
# Processors round differently, and that may flip a few of a quantizer's codes.
_PROBE_TOLERANCE, _PROBE_SHARE = 1e-3, 0.9


class _Checked(nn.Module):
    """The user's module, held to the shape that its front end states."""

    def __init__(self, front_end: FrontEnd) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # random weights must be the same on every rank
            self.module = front_end.build()
        if not isinstance(self.module, nn.Module):
            problem = f"the front end's `build` gave a {type(self.module).__name__}"
            raise LowresError(problem, key="task", fix="return a torch.nn.Module")
        self._shape = partial(shape_of, front_end)

    def forward(self, wave: Tensor) -> Tensor:
        features, expected = self.module(wave), self._shape(len(wave))
        if not isinstance(features, Tensor) or features.shape != expected:
            found = tuple(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
            problem = f"the front end gave {found} for {len(wave):,} samples, and its `shape` says {expected}"
            raise LowresError(problem, key="task", fix="return a tensor of (frames, width), and make `shape` agree")
        return features


def build_front_end(front_end: FrontEnd, device: torch.device) -> nn.Module:
    module = None
    if device.type == "meta":
        with suppress(RuntimeError, ValueError), device:  # from_pretrained() and Tensor.item() raise these there
            module = _Checked(front_end)
    return (module or _Checked(front_end)).requires_grad_(False).eval().to(device)


class UserFrontEndCache(FrontEndCache):
    def __init__(self, front_end: FrontEnd, max_seconds: float, samples: Callable[[Sizes], int]) -> None:
        """`samples` gives the length of the clip of an example with these sizes."""
        build, shape = partial(build_front_end, front_end), partial(shape_of, front_end)
        name, self.sample_rate = type(front_end).__name__, front_end.sample_rate
        super().__init__(FrontEndSpec(name, list, build, self.sample_rate, shape, samples=samples))
        self._kind, self._max_samples_allowed = type(front_end), round(max_seconds * SAMPLE_RATE)
        # These are read at once, since `build` may add to them.
        self._attributes = json.dumps(vars(front_end), default=_described, skipkeys=True)

    @cached_property
    def shards(self) -> Shards:
        """Open the store of this code, these attributes and these weights.

        Weights that torch does not hold, and code in other files, cannot be read. So a store also keeps the features
        of one made-up clip, and a front end that gives others gets the next store. They are compared and not hashed,
        since the nodes of a job must agree on the store.
        """
        module = self._build_on_cpu()
        kinds = {*self._kind.__mro__, *(kind for part in module.modules() for kind in type(part).__mro__)}
        weights = [_described(it) for it in (*module.parameters(), *module.buffers())]
        identity = digest([self._kind.__qualname__, self._attributes, _code_of(kinds - {FrontEnd, _Checked}), weights])
        with torch.no_grad():
            probe = self.compute(module, [Wave(self._probe_clip())])[0].contiguous().numpy()
        for number in count():
            # The probe is written before any entry, so it is looked for after them.
            shards = self._open([identity, number])
            (probes := Shards(shards.folder / _PROBE)).refresh()
            known = probes.get(_PROBE)
            if known is None and not len(shards):
                with suppress(LowresError):  # filling the cache reports a full disk
                    probes.put(_PROBE, probe)
                    probes.flush()
                break
            if known is not None and _agree(known, probe):
                break
        return shards

    def _probe_clip(self) -> Tensor:
        samples = min(_PROBE_SECONDS * SAMPLE_RATE, self._max_samples_allowed)
        samples = samples if self.shape(samples)[0] > 0 else self._max_samples_allowed
        noise = np.random.RandomState(0).normal(0, 0.1, samples_at(samples, self.sample_rate))
        return torch.tensor(noise * np.linspace(0, 1, len(noise)), dtype=torch.float32)


def _agree(known: np.ndarray, found: np.ndarray) -> bool:
    if known.shape != found.shape:
        return False
    typical = np.median(np.abs(np.nan_to_num(known)))
    return np.isclose(found, known, _PROBE_TOLERANCE, _PROBE_TOLERANCE * typical, equal_nan=True).mean() >= _PROBE_SHARE


def _code_of(kinds: set[type]) -> list[str]:
    """Return the checksums of the files that define these classes."""
    checksums = set()
    for kind in kinds:
        with suppress(TypeError, OSError):  # a built-in class has no file
            checksums.add(file_checksum(Path(inspect.getfile(kind))))
    return sorted(checksums)


def _described(value: Any) -> Any:
    """Describe a value that JSON cannot hold, in the same way in every process."""
    if isinstance(value, Tensor):
        value = value.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(_described, value))
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
