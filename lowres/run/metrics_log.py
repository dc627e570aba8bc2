"""Write and read a run's metrics.jsonl."""

import errno
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowres.files.atomic import atomic_write
from lowres.files.text import json_line
from lowres.run.folder import FORMAT_VERSION


def as_line(values: dict[str, Any]) -> str:
    return json_line(_finite(values) | {"format_version": FORMAT_VERSION})


def append(path: Path, text: str) -> None:
    """Append all of the text or none of it. It starts on a new line, even if a kill left the last line incomplete."""
    with path.open("a+b", buffering=0) as file:
        size = file.tell()
        cut_short = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        data = b"\n" * bool(cut_short) + text.encode()
        if file.write(data) < len(data):
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def rewind(path: Path, step: int) -> None:
    """Drop the steps that will be trained again, and any line that a kill cut short. Events stay."""
    with atomic_write(path, path.with_suffix(".partial")) as partial, partial.open("wb") as file:
        file.writelines(line + b"\n" for line, values in _records(path) if "event" in values or values["step"] <= step)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity with None, because JSON cannot represent them."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records in the log, without any line that a kill cut short."""
    return (values for _, values in _records(path))


def events(path: Path, name: str) -> Iterator[dict[str, Any]]:
    return (values for values in read(path) if values.get("event") == name)


def _records(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Yield each whole line with its values, one at a time, since a log may have millions."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                values = json.loads(line)
            except ValueError:
                continue
            if isinstance(values, dict) and ("event" in values or isinstance(values.get("step"), int)):
                yield line.rstrip(), values
