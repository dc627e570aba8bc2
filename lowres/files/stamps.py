"""Tell whether files have changed, without reading them."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


def stamps(paths: Iterable[Path]) -> Iterator[Any]:
    """The change time is among them because tools that copy and unpack files can set the other times."""
    for path in paths:
        try:
            status = path.stat()
            yield str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except (OSError, ValueError):
            yield str(path)


def digest(items: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for item in items:
        hasher.update(json.dumps(item, sort_keys=True).encode())
    return hasher.hexdigest()[:32]
