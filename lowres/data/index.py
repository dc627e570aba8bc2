"""The checked examples of one or more data files, as Arrow tables that every rank maps into memory."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lowres.errors import ExitCode, LowresError
from lowres.files import locations
from lowres.files.atomic import cache_file
from lowres.files.stamps import digest

FORMAT_VERSION = 5
# Examples are read this many at a time, so that memory does not grow with the data.
_CHUNK = 1024

Example = Mapping[str, Any]


class IndexPart(NamedTuple):
    table: str  # an Arrow file, whose columns the task chooses
    file: str  # the user's data file, for messages
    weight: float = 1.0


def store(parts: Sequence[IndexPart], copies: int = 1) -> Path:
    """Write the file that lists these parts, and return its path for `Index` to open.

    With several `copies`, the parts are those of the first copy, then those of the second, and so on. Each copy has the
    same rows at another speed.
    """
    path = locations.indexes() / f"{digest([*parts, copies])}.index.json"
    with cache_file(path) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, "parts": parts, "copies": copies}).encode())
    return path


class Index:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            stored = json.loads(path.read_bytes())
            self.parts, self.copies = [IndexPart(*part) for part in stored["parts"]], stored.get("copies", 1)
            tables = [pa.ipc.open_file(pa.memory_map(part.table)).read_all() for part in self.parts]
        except (OSError, ValueError) as error:
            raise LowresError(
                "the data index is missing or damaged",
                where=str(path),
                fix="run `lowres launch` again, which rebuilds it",
                exit_code=ExitCode.RUN_FAILED,
            ) from error
        self.lengths: list[int] = [table.num_rows for table in tables]
        self._table = pa.concat_tables(tables)
        self._batches = [
            (batch, part.file) for table, part in zip(tables, self.parts, strict=True) for batch in table.to_batches()
        ]
        self._starts = np.cumsum([0, *(batch.num_rows for batch, _ in self._batches)])

    def __len__(self) -> int:
        return self._table.num_rows

    def take(self, positions: Sequence[int] | np.ndarray) -> list[Example]:
        """Return the examples at these positions, each with the `file` that it came from."""
        wanted = np.asarray(positions, dtype=np.int64)
        order = wanted.argsort(kind="stable")
        found = [
            row | {"file": file} for batch, file in self._take_by_batch(wanted[order]) for row in batch.to_pylist()
        ]
        return [found[at] for at in order.argsort()]

    def in_chunks(self, done: int = 0, among: np.ndarray | None = None) -> Iterator[list[Example]]:
        """Yield all the examples, or those at these positions, without the first `done` chunks."""
        positions = range(len(self)) if among is None else among
        for start in range(done * _CHUNK, len(positions), _CHUNK):
            yield self.take(positions[start : start + _CHUNK])

    def one_of_each_group(self, among: np.ndarray | None = None) -> Iterator[Example]:
        """Yield each group's first example, in the whole index or among these positions."""
        firsts = self.firsts if among is None else among[np.sort(np.unique(self.groups[among], return_index=True)[1])]
        for start in range(0, len(firsts), _CHUNK):
            yield from self.take(firsts[start : start + _CHUNK])

    def column(self, name: str) -> np.ndarray:
        return self._table[name].to_numpy()

    def cells(self, name: str, ascending: np.ndarray) -> Iterator[pa.Array]:
        """Yield one column's values at these sorted positions, one record batch at a time."""
        return (batch[name] for batch, _ in self._take_by_batch(ascending, [name]))

    @cached_property
    def groups(self) -> np.ndarray:
        """For each example, the number of its `group`, in the order in which the groups first appear."""
        return np.concatenate(
            [chunk.indices.to_numpy() for chunk in self._table["group"].dictionary_encode().chunks]
            or [np.zeros(0, np.int32)]
        )

    @cached_property
    def firsts(self) -> np.ndarray:
        """The position of each group's first example."""
        return np.flatnonzero(np.diff(np.maximum.accumulate(self.groups), prepend=np.int32(-1)))

    def _take_by_batch(
        self, ascending: np.ndarray, columns: list[str] | None = None
    ) -> Iterator[tuple[pa.RecordBatch, str]]:
        """Yield the rows at these positions, batch by batch. Table.take() would first copy all batches into one."""
        borders = np.searchsorted(ascending, self._starts)
        for number in np.flatnonzero(np.diff(borders)):
            batch, file = self._batches[number]
            offsets = ascending[borders[number] : borders[number + 1]] - self._starts[number]
            yield (batch.select(columns) if columns else batch).take(offsets), file
