"""The checked examples of a data file, as an Arrow table that every rank maps into memory."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowres.config import locations
from lowres.errors import ExitCode, LowresError

FORMAT_VERSION = "1"
# Examples are read this many at a time, so that memory does not grow with the data.
_CHUNK = 1024

Example = Mapping[str, Any]


@dataclass(frozen=True)
class CheckedData:
    table: pa.Table  # one row for each example; the task chooses the columns
    fingerprint: str  # of what the examples say, wherever their files lie
    notes: list[str]


def store(table: pa.Table) -> Path:
    """Write the table into the cache, named by its content, so that no launch changes another's index."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema.with_metadata({"format_version": FORMAT_VERSION})) as writer:
        writer.write_table(table)
    content = sink.getvalue()
    path = locations.cache() / "index" / f"{hashlib.sha256(content).hexdigest()[:32]}.arrow"
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise LowresError(
            f"cannot write the data index: {error.strerror}",
            where=str(path.parent),
            fix="point XDG_CACHE_HOME at a writable folder with free space",
        ) from error
    return path


class Index:
    def __init__(self, path: Path) -> None:
        try:
            self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        except (OSError, pa.ArrowInvalid) as error:
            raise LowresError(
                "the data index is missing or damaged",
                where=str(path),
                fix="run `lowres launch` again, which rebuilds it",
                exit_code=ExitCode.RUN_FAILED,
            ) from error

    def __len__(self) -> int:
        return self._table.num_rows

    def take(self, positions: list[int]) -> list[Example]:
        return self._table.take(pa.array(positions, pa.int64())).to_pylist()

    def in_chunks(self, done: int = 0) -> Iterator[list[Example]]:
        for start in range(done * _CHUNK, len(self), _CHUNK):
            yield self._table.slice(start, _CHUNK).to_pylist()

    def numbered(self, column: str) -> np.ndarray:
        """For each example, its value's number in the order in which the values first appear."""
        return self._table[column].combine_chunks().dictionary_encode().indices.to_numpy()
