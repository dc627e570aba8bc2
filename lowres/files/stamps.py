"""Detect changes to files without reading them, and hash values for cache keys."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


def stamps(paths: Iterable[Path]) -> Iterator[Any]:
    """Yield each file's path, size, mtime and ctime. The ctime is needed because copying tools can set the mtime."""
    for path in paths:
        try:
            status = path.stat()
            yield str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except (OSError, ValueError):
            yield str(path)


def stamp_id(path: Path) -> int:
    """Return a number that changes when the file's stamp does."""
    return short_id(hashlib.blake2b(repr(next(stamps([path]))).encode()).hexdigest())


def short_id(hexadecimal: str) -> int:
    """Return the first 60 bits of a hash, which fit a table's integer column."""
    return int(hexadecimal[:15], 16)


def digest(items: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for item in items:
        hasher.update(json.dumps(item, sort_keys=True).encode())
    return hasher.hexdigest()[:32]
