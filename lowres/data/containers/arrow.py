"""Read Parquet and Arrow files, as Hugging Face datasets saves them."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import compute, parquet

from lowres.data.containers.base import Choose, Manifest, with_layout
from lowres.data.embedded_audio import cache_audio
from lowres.data.fields import Fields, normalize_keys, normalize_name
from lowres.data.layouts.sample import Sample
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.files.text import begins_with

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
MAGIC = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)
_ROWS_AT_A_TIME = 256
_ROWS_SAMPLED = 16


def open_arrow(path: Path, choose: Choose, *, others: bool) -> Manifest:
    """With `others`, the records also have every other column that holds single values, as text."""
    with _opened(path, None, _ROWS_SAMPLED) as (schema, batches):
        first = next(batches, None)
        rows = [_plain(row, saves_audio=False) for row in first.to_pylist()] if first else []
    names = [normalize_name(name) for name in schema.names]
    layout = choose(Sample(names, rows))
    single = {normalize_name(field.name) for field in schema if others and _is_single(field.type)} - set(layout.tree)
    columns = [name for name in schema.names if normalize_name(name) in (*layout.tree, *single)]
    manifest = with_layout(path, _records(path, columns, {*layout.texts, *single}), layout, names)
    manifest.unread.extend(key for row in (dict.fromkeys(names), *rows) for key in layout.unread(row))
    return manifest


def _records(path: Path, columns: list[str], texts: Collection[str]) -> Iterator[tuple[int, Fields]]:
    """Yield these columns of each row, numbered. Columns in `texts` are converted to text from any type."""
    with _opened(path, columns, _ROWS_AT_A_TIME) as (schema, batches):
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features, number = metadata.get("info", {}).get("features", {}), 0
        for batch in batches:
            cells = [
                _as_text(batch[name], features.get(name))
                if normalize_name(name) in texts
                else map(_plain, batch[name].to_pylist())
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


def _plain(value: Any, saves_audio: bool = True) -> Any:
    """Return a value as JSON would give it. Audio's bytes are saved to the cache, and replaced with that file's path.

    Training reads clips in random order, and Parquet would decompress a whole row group for each one.
    """
    if isinstance(value, list):
        return [_plain(item, saves_audio) for item in value]
    if isinstance(value, bytes):
        return str(cache_audio(value)) if saves_audio else ""
    if not isinstance(value, dict):
        return value
    # A struct has the keys of all its rows, and those that this row lacks are null.
    fields = normalize_keys([(key, _plain(item, saves_audio)) for key, item in value.items() if item is not None])
    if "bytes" in fields:
        fields["path"] = fields.pop("bytes")
    return fields


@contextmanager
def _opened(path: Path, columns: list[str] | None, rows: int) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    is_arrow = begins_with(path, (_ARROW_FILE, _ARROW_STREAM))
    try:
        if not is_arrow:
            with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                yield file.schema_arrow, file.iter_batches(rows, columns=columns)
            return
        with pa.memory_map(str(path)) as mapped:
            table = (pa.ipc.open_file if begins_with(path, _ARROW_FILE) else pa.ipc.open_stream)(mapped).read_all()
            table.validate()
            yield table.schema, iter(table.to_batches(rows))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        problem = f"cannot read the {'Arrow' if is_arrow else 'Parquet'} file: {error}"
        raise LowresError(problem, where=shown(path), fix="copy it again") from error
