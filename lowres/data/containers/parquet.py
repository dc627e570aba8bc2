"""Parquet, as Hugging Face datasets saves it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from lowres.config.locations import shown
from lowres.data.extracted import keep
from lowres.data.fields import Fields, by_plain_name, plain_name
from lowres.errors import LowresError

MAGIC = b"PAR1"
_ROWS_AT_A_TIME = 256


def column_names(path: Path) -> list[str]:
    with _opened(path) as file:
        return [plain_name(name) for name in file.schema_arrow.names]


def records(path: Path, wanted: Collection[str]) -> Iterator[tuple[int, Fields]]:
    with _opened(path) as file:
        columns = [name for name in file.schema_arrow.names if plain_name(name) in wanted]
        rows = (row for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=columns) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield number, by_plain_name([(name, _with_files(value)) for name, value in row.items()])


def _with_files(value: Any) -> Any:
    """Training reads clips in random order, for which Parquet would unpack a whole row group each time."""
    if isinstance(value, list):
        return [_with_files(item) for item in value]
    content = value.get("bytes") if isinstance(value, dict) else value
    return str(keep(content)) if isinstance(content, bytes) else value


@contextmanager
def _opened(path: Path) -> Iterator[parquet.ParquetFile]:
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise LowresError(f"cannot read the Parquet file: {error}", where=shown(path), fix="copy it again") from error
