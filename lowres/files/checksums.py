"""Identify files by their content. Large files are read once, and their checksum is kept until they change."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from lowres.errors import LowresError
from lowres.files import locations
from lowres.files.atomic import cache_file, read_errors
from lowres.files.stamps import digest, stamps

_THREADS = 8


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_checksum(paths: Sequence[Path]) -> str:
    """Return one checksum for the files' contents, in this order. Their names and places do not affect it."""

    def read(path: Path) -> str:
        with read_errors(path):
            return file_checksum(path)

    def compute() -> str:
        with ThreadPoolExecutor(_THREADS) as pool:
            return digest(pool.map(read, paths))

    return cached_checksum(["files", *stamps(paths)], compute)


def cached_checksum(key: Iterable[Any], compute: Callable[[], str]) -> str:
    """Return `compute()`, or its earlier result for the same `key`, which holds the stamps of the files it reads."""
    path = locations.cache() / "checksums" / digest(key)
    with suppress(OSError, ValueError):
        if known := path.read_text("ascii"):
            return known
    value = compute()
    with suppress(LowresError), cache_file(path) as file:  # if this fails, the next call is only slower
        file.write(value.encode())
    return value
