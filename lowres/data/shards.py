"""A key-value store of byte strings, in memory-mapped safetensors files that many processes can add to at once.

A shard is written under a unique name and renamed when complete. So writers need no lock, and a killed writer loses
only what it had not yet written. Each entry's name includes its checksum.
"""

import os
import shutil
import time
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from lowres.errors import ExitCode, LowresError
from lowres.files.atomic import atomic_write
from lowres.files.locations import nearest_existing

FORMAT_VERSION = "1"
SHARD_BYTES = 256 * 2**20
SHARD_SECONDS = 60
# A partial file this old is abandoned: no running writer takes so long.
ABANDONED_SECONDS = 3600
# The rest is left for checkpoints, and for other programs.
SHARE_OF_FREE_DISK = 0.8


class _Shard(NamedTuple):
    path: Path
    file: Any


class Shards:
    def __init__(self, folder: Path, about: Mapping[str, str] | None = None) -> None:
        """Use the store in `folder`. `about` is readable metadata, which is written into each new shard."""
        self.folder = folder
        self.about = dict(about or {})
        self.damaged = 0  # the number of damaged shards that were found and removed
        self._opened: set[Path] = set()
        self._entries: dict[str, tuple[_Shard, str]] = {}
        self._pending: dict[str, np.ndarray] = {}  # by key
        self._pending_bytes = 0
        self._pending_since = 0.0

    def __contains__(self, key: str) -> bool:
        return key in self._entries or key in self._pending

    def __len__(self) -> int:
        return len(self._entries)

    def refresh(self) -> None:
        """Open any new shards in the folder. An open shard stays readable even if its file is deleted."""
        for path in sorted(set(self.folder.glob("*.safetensors")) - self._opened):
            try:
                shard = _Shard(path, safe_open(path, framework="numpy"))
            except OSError:
                continue  # it was just deleted, or belongs to another user
            except SafetensorError:
                self._remove_damaged(path)
                continue
            self._opened.add(path)
            about = shard.file.metadata() or {}
            if about.pop("format_version", None) == FORMAT_VERSION:
                self.about = about | self.about
                self._entries |= {name.partition(":")[0]: (shard, name) for name in shard.file.keys()}  # noqa: SIM118

    def get(self, key: str) -> np.ndarray | None:
        """Return a key's value, or None if it is absent or damaged."""
        if (pending := self._pending.get(key)) is not None:
            return pending
        if (entry := self._entries.get(key)) is None:
            return None
        shard, name = entry
        value = shard.file.get_tensor(name)
        if name == _name(key, value):
            return value
        self._entries.pop(key, None)
        self._remove_damaged(shard.path)
        return None

    def put(self, key: str, value: np.ndarray) -> None:
        """Add an entry. Other processes can read it after `flush` and their own `refresh`."""
        if not self._pending:
            self._pending_since = time.monotonic()
        self._pending[key] = value
        self._pending_bytes += value.nbytes
        if self._pending_bytes >= SHARD_BYTES or time.monotonic() - self._pending_since >= SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        pending, self._pending, self._pending_bytes = self._pending, {}, 0
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._remove_abandoned()
            with atomic_write(self.folder / f"{uuid.uuid4().hex}.safetensors") as partial:
                named = {_name(key, value): value for key, value in pending.items()}
                save_file(named, partial, metadata=self.about | {"format_version": FORMAT_VERSION})
        except (OSError, SafetensorError) as error:
            raise LowresError(
                f"cannot write the encoder cache: {error}",
                where=str(self.folder),
                fix="point XDG_CACHE_HOME at a writable folder with room, or pass `--set profile.encoder_cache=false`",
                exit_code=ExitCode.RUN_FAILED,
            ) from error
        self.refresh()

    def _remove_damaged(self, path: Path) -> None:
        with suppress(OSError):
            path.unlink()
            self.damaged += 1

    def _remove_abandoned(self) -> None:
        for path in self.folder.iterdir():
            with suppress(OSError):
                if path.suffix != ".safetensors" and time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()


def cache_space(folder: Path) -> int:
    """Return the number of bytes that a cache may add under `folder`."""
    nearest = nearest_existing(folder)
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return int(shutil.disk_usage(nearest).free * SHARE_OF_FREE_DISK) if writable else 0


def _name(key: str, value: np.ndarray) -> str:
    return f"{key}:{zlib.crc32(value.data):08x}"
