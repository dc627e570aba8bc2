"""Keep long recordings that cannot be read from the middle in the cache, decoded, so that each is decoded once."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from lowres.data.shards import cache_space
from lowres.errors import LowresError
from lowres.files import locations
from lowres.files.atomic import cache_file
from lowres.files.stamps import digest, stamps

_BYTES_PER_SAMPLE = 4
_NAME = "samples.f32"
_without_room: set[Path] = set()


class _NoRoomError(Exception):
    """The copies have used up their share of the disk."""


def copy_path(recording: Path, key: Sequence[Any]) -> Path:
    """Return where the copy of a recording, as it is now, belongs. `key` says how it is decoded."""
    return locations.decoded_audio() / digest([*stamps([recording]), *key]) / _NAME


def read_copy(path: Path, start: int, count: int) -> np.ndarray | None:
    """Return a part of a copy, or None if there is no copy."""
    with suppress(OSError):
        return np.fromfile(path, np.float32, count, offset=start * _BYTES_PER_SAMPLE)
    return None


def write_copy(path: Path, blocks: Iterable[np.ndarray]) -> bool:
    """Write a copy, unless another process has. Return False if the cache cannot take it."""
    if path in _without_room:
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _write(path, blocks)
    except (_NoRoomError, LowresError, OSError):
        _without_room.add(path)
    return path not in _without_room


def _write(path: Path, blocks: Iterable[np.ndarray]) -> None:
    # Together, the copies take at most half of the room that the cache would have without them.
    used = sum(copy.stat().st_size for copy in locations.decoded_audio().glob(f"*/{_NAME}"))
    room = (cache_space(path.parent) - used) // 2
    with cache_file(path) as file:
        for block in blocks:
            if (room := room - block.nbytes) < 0:
                raise _NoRoomError
            file.write(block.tobytes())
