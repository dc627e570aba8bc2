"""Make another index table from a manifest's, such as a part of its rows, and keep it in the cache beside that one."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from lowres.data.index import Example, Index, IndexPart, store
from lowres.data.indexing import CHUNK_ROWS, Indexed
from lowres.files.atomic import cache_file
from lowres.files.stamps import digest


def derived(
    manifest: Indexed,
    key: Sequence[Any],
    batches: Callable[[], Iterable[pa.RecordBatch]],
    changes: Callable[[], dict[str, Any]] = dict,
    *,
    reuse: bool = True,
) -> Indexed:
    """Return the manifest with a table of these `batches`. `key` has everything else that they depend on.

    `changes` is called once the table is written, and gives other fields of the result.
    """
    # A task's files share a table if it gives the same examples for them.
    record = Path(manifest.table).with_suffix(f".{digest([*key, manifest.file, manifest.content])}.json")
    table, rows = record.with_suffix(".arrow"), 0
    with suppress(OSError, ValueError):
        known = Indexed.model_validate_json(record.read_bytes())
        if reuse and table.stat().st_size == known.table_bytes:
            return known
    with cache_file(table) as file, pa.ipc.new_file(file, table_of(manifest).schema) as writer:
        for batch in batches():
            writer.write_batch(batch)
            rows += batch.num_rows
    built = manifest.changed(table=str(table), table_bytes=table.stat().st_size, rows=rows, **changes())
    with cache_file(record) as file:
        file.write(json.dumps(built.model_dump()).encode())
    return built


def table_of(manifest: Indexed) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(manifest.table)).read_all()


def index_of(manifest: Indexed) -> Index:
    return Index(store([IndexPart(manifest.table, manifest.file)]))


def as_batches(examples: Iterable[Example], like: Indexed) -> Iterator[pa.RecordBatch]:
    remaining, schema = iter(examples), table_of(like).schema
    while chunk := list(islice(remaining, CHUNK_ROWS)):
        yield pa.RecordBatch.from_pylist(chunk, schema)
