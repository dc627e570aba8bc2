"""Read Parquet files, as Hugging Face datasets saves them."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import compute, parquet

from lowres.data.embedded_audio import cache_audio
from lowres.data.fields import Fields, normalize_keys, normalize_name
from lowres.errors import LowresError
from lowres.files.locations import shown

MAGIC = b"PAR1"
_ROWS_AT_A_TIME = 256


def column_names(path: Path) -> list[str]:
    with _opened(path) as file:
        return [normalize_name(name) for name in file.schema_arrow.names]


def records(
    path: Path, wanted: Collection[str], texts: Collection[str], *, others: bool = False
) -> Iterator[tuple[int, Fields]]:
    """Yield the `wanted` columns of each row, numbered. Columns in `texts` are converted to text from any type.

    With `others`, so is every other column that holds single values.
    """
    with _opened(path) as file:
        single = {normalize_name(field.name) for field in file.schema_arrow if others and _is_single(field.type)}
        wanted, texts = {*wanted, *single}, {*texts, *single.difference(wanted)}
        columns = [name for name in file.schema_arrow.names if normalize_name(name) in wanted]
        metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features, number = metadata.get("info", {}).get("features", {}), 0
        for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=columns):
            cells = [
                _as_text(batch[name], features.get(name))
                if normalize_name(name) in texts
                else map(_extract_audio, batch[name].to_pylist())
                for name in columns
            ]
            for row in zip(*cells, strict=True):
                yield (number := number + 1), normalize_keys([*zip(columns, row, strict=True)])


def _is_single(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_primitive(kind) or pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _as_text(column: pa.Array, feature: Any) -> list[Any]:
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        names = dict(enumerate(feature.get("names", ())))
        return [names.get(label) for label in column.to_pylist()]
    if pa.types.is_floating(column.type):
        column = compute.if_else(compute.is_nan(column), None, column)
    return (column if pa.types.is_nested(column.type) else column.cast(pa.large_string())).to_pylist()


def _extract_audio(value: Any) -> Any:
    """Save audio bytes to the cache, and replace them with the file's path.

    Training reads clips in random order, and Parquet would decompress a whole row group for each one.
    """
    if isinstance(value, list):
        return [_extract_audio(item) for item in value]
    content = value.get("bytes") if isinstance(value, dict) else value
    return str(cache_audio(content)) if isinstance(content, bytes) else value


@contextmanager
def _opened(path: Path) -> Iterator[parquet.ParquetFile]:
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise LowresError(f"cannot read the Parquet file: {error}", where=shown(path), fix="copy it again") from error
