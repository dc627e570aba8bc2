"""A run's metrics.jsonl."""

import errno
import json
import math
import os
from pathlib import Path
from typing import Any

from lowres.files.atomic import atomic_write
from lowres.run.folder import FORMAT_VERSION


def as_line(values: dict[str, Any]) -> str:
    return json.dumps(_finite(values) | {"format_version": FORMAT_VERSION}) + "\n"


def append(path: Path, text: str) -> None:
    """All of it or none, and on a line of its own even after one that a kill cut short."""
    with path.open("a+b", buffering=0) as file:
        size = file.tell()
        cut_short = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        data = b"\n" * bool(cut_short) + text.encode()
        if file.write(data) < len(data):
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def rewind(path: Path, step: int) -> None:
    """Drop the steps that will be trained again, and any line that a kill cut short. Events stay."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    with atomic_write(path, path.with_suffix(".partial")) as partial:
        partial.write_bytes(b"".join(line + b"\n" for line in lines if _holds(line, step)))


def _holds(line: bytes, step: float) -> bool:
    try:
        values = json.loads(line)
        return "event" in values or values["step"] <= step
    except (ValueError, TypeError, KeyError):
        return False


def _finite(value: Any) -> Any:
    """JSON has no NaN, so it is written as null."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read(path: Path) -> list[dict[str, Any]]:
    """Without any line that a kill cut short."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if _holds(line, math.inf)]


def events(path: Path, name: str) -> list[dict[str, Any]]:
    return [values for values in read(path) if values.get("event") == name]
