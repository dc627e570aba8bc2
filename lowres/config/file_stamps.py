"""Tell whether files have changed, without reading them."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


def model_files(name: str) -> list[Path]:
    """Those of a model's folder, or as many of a Hub model's as have been downloaded."""
    folder = Path(name)
    if not folder.is_absolute():
        from huggingface_hub import try_to_load_from_cache

        config = None
        with suppress(ValueError):  # a malformed name, which planning will report
            config = try_to_load_from_cache(name, "config.json")
        if not isinstance(config, str):
            return []
        folder = Path(config).parent
    return sorted(folder.iterdir())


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
