"""Index the data of a user's task: each example as JSON, with the sizes and the target count that the task gave it.

The index is rebuilt for every plan, since the task's code may have changed.
"""

import hashlib
import json
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from lowres.config.stage import DataSpec
from lowres.data.checking import TASK_FORMAT, CheckedData, check, require_unweighted
from lowres.data.derived import index_of
from lowres.data.examples import COLUMNS
from lowres.data.index import Example
from lowres.data.indexing import CHUNK_ROWS, Indexed
from lowres.data.problems import Problem, Problems
from lowres.data.row_columns import as_columns
from lowres.data.rows import BadRowError
from lowres.data.sources import paths_of
from lowres.errors import LowresError
from lowres.files import locations
from lowres.files.atomic import cache_file
from lowres.files.checksums import files_checksum
from lowres.files.locations import shown
from lowres.files.stamps import digest
from lowres.tasks.user.base import Task, defines

_SHARED = ("row", "clips", "group", "all_samples", "samples", "context", "targets", "clip_count", "columns")
_COLUMNS = pa.schema(
    [*map(COLUMNS.field, _SHARED), ("position", pa.int64()), ("sizes", pa.list_(pa.int64())), ("own", pa.string())]
)
_KEYS_FOR_ANY_DATA = ("train", "eval", "bad_rows", "eval_fraction", "eval_split_by")
_SAMPLED_BLOCKS, _BLOCK_BYTES = 64, 2**14


def user_example(example: Example) -> dict[str, Any]:
    """Convert a row of the index to the example that the user's task sees."""
    return json.loads(example["own"]) | {"file": example["file"], "row": example["row"]}


def read_examples(
    task: Task, spec: DataSpec, split: Literal["train", "eval"], earlier: Path | None = None
) -> CheckedData:
    indexer = _IndexWriter(task)
    if not defines(task, "examples"):
        checked = check(spec, split, None, "", keeps_text=True, earlier=earlier)
        sized = [indexer.write(_manifest_rows(manifest), manifest) for manifest in checked.manifests]
        return replace(checked, manifests=sized)
    for key, field in DataSpec.model_fields.items():
        if key not in _KEYS_FOR_ANY_DATA and getattr(spec, key) != field.default:
            problem = f"`data.{key}` is for manifests, and this task reads its files itself"
            raise LowresError(problem, key=f"data.{key}", fix="remove it")
    require_unweighted(spec, split)
    paths = [(path, it.weight) for it in spec.sources(split) for path in paths_of(it)]
    sized = [indexer.write(_task_rows(task, path), _empty_source(path)) for path, _ in paths]
    return CheckedData(spec, sized, [weight for _, weight in paths]).part(split)


def at_speed(task: Task, example: dict[str, Any], _: float) -> Example | None:
    """Ask the task about an example whose clip has a new speed. Return None if it rejects the new length."""
    example["own"] = json.dumps(json.loads(example["own"]) | {"samples": example["samples"]})
    try:
        return example | _IndexWriter(task).measured(example)
    except BadRowError:
        return None


def _manifest_rows(manifest: Indexed) -> Iterator[Example]:
    for chunk in index_of(manifest).in_chunks():
        for row in chunk:
            path = row["clips"][0]["path"] if len(row["clips"]) == 1 else None
            fields = {"text": row["reference"], "prompt": row["prompt"], "path": path, "samples": row["samples"]}
            yield {**row, "own": json.dumps(fields), "fault": None if path else "a task takes one clip per row"}


def _task_rows(task: Task, path: Path) -> Iterator[Example]:
    no_audio = {"file": str(path), "clips": [], "all_samples": 0, "samples": 0, "context": 0, "clip_count": 0}
    for number, example in enumerate(_task_examples(task, path), 1):
        try:
            fields = json.dumps({**example}, default=lambda value: value.item())
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise LowresError(
                "`examples` must give dicts of numbers, text and lists",
                where=f"{shown(path)}:{number}",
                fix="give a reference to the example, such as its number, and read its arrays in `collate`",
            ) from error
        yield no_audio | {"row": number, "own": fields, "columns": as_columns(json.loads(fields)), "fault": None}


def _task_examples(task: Task, path: Path) -> Iterator[Mapping[str, Any]]:
    try:
        yield from task.examples(path)
    except BadRowError as error:
        raise LowresError(str(error), where=shown(path), fix="fix the file, or remove it from `data`") from error


def _empty_source(path: Path) -> Indexed:
    return Indexed(
        file=str(path),
        format=TASK_FORMAT,
        table="",
        table_bytes=0,
        rows=0,
        fingerprint=(fingerprint := _fingerprint(path)),
        content=digest([fingerprint, files_checksum(_files_in(path) if path.is_dir() else [path])]),
        problems=Problems(listing=""),
        notes=[],
    )


def _files_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def _fingerprint(path: Path) -> str:
    """Digest a folder's listing, or a file's size and evenly spaced blocks. Older records have only this."""
    if path.is_dir():
        return digest([str(it.relative_to(path)), it.stat().st_size] for it in _files_in(path))
    size, content_hash = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
            file.seek(start)
            content_hash.update(file.read(_BLOCK_BYTES))
    return digest([size, content_hash.hexdigest()])


class _IndexWriter:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._position = 0
        self._size_count: int | None = None

    def write(self, rows: Iterable[Example], source: Indexed) -> Indexed:
        problems, start = source.problems.model_copy(deep=True), self._position
        problem_lines = [Path(problems.listing).read_bytes()] if problems.listing else []
        sized = self._sized(rows, problems, problem_lines)
        targets_hash, content_hash = hashlib.sha256(), hashlib.sha256()
        batches = []
        while chunk := list(islice(sized, CHUNK_ROWS)):
            batches.append(pa.RecordBatch.from_pylist(chunk, _COLUMNS))
            content_hash.update(batches[-1].serialize())
            # The fingerprint leaves out the examples' own fields, whose paths change when the data is moved.
            targets_hash.update(json.dumps([(row["row"], row["targets"]) for row in chunk]).encode())
        # The table is named by its content, so that it does not replace one that another run is reading.
        table = locations.indexes() / f"{digest([content_hash.hexdigest(), repr(problem_lines)])}.arrow"
        with cache_file(table) as file, pa.ipc.new_file(file, _COLUMNS) as writer:
            for batch in batches:
                writer.write_batch(batch)
        with cache_file(listing := table.with_suffix(".problems.jsonl")) as file:
            file.writelines(problem_lines)
        return source.changed(
            table=str(table),
            table_bytes=table.stat().st_size,
            rows=self._position - start,
            fingerprint=digest([source.fingerprint, targets_hash.hexdigest()])[:16],
            content=digest([source.content, targets_hash.hexdigest()]),
            problems=problems.changed(listing=str(listing)),
        )

    def _sized(self, rows: Iterable[Example], problems: Problems, lines: list[bytes]) -> Iterator[dict[str, Any]]:
        for row in rows:
            try:
                if row["fault"]:
                    raise BadRowError(row["fault"])
                measures = self.measured(row)
            except BadRowError as error:
                problems.add(problem := Problem(row["file"], row["row"], str(error)))
                lines.append(json.dumps(problem._asdict()).encode() + b"\n")
                continue
            yield {"group": self._position, **row, **measures, "position": self._position}
            self._position += 1

    def measured(self, row: Example) -> dict[str, Any]:
        given = user_example(row)
        return self._checked(self._task.sizes(given), self._task.count_targets(given), given)

    def _checked(self, sizes: Any, targets: Any, example: Mapping[str, Any]) -> dict[str, Any]:
        def make_error(problem: str, fix: str) -> LowresError:
            return LowresError(problem, where=f"{shown(Path(example['file']))}:{example['row']}", fix=fix)

        if not isinstance(sizes, tuple | list) or not sizes or not all(_is_int_at_least(size, 0) for size in sizes):
            raise make_error(f"`sizes` gave {sizes!r}", "return a tuple of whole numbers, such as `(frames,)`")
        self._size_count = self._size_count or len(sizes)
        if len(sizes) != self._size_count:
            problem = f"`sizes` gave {len(sizes)} numbers here, and {self._size_count} for earlier examples"
            raise make_error(problem, "return the same number of sizes for every example")
        if not _is_int_at_least(targets, 1):
            raise make_error(f"`count_targets` gave {targets!r}", "return 1 or more, or raise lowres.BadRowError")
        return {"sizes": list(map(operator.index, sizes)), "targets": operator.index(targets)}


def _is_int_at_least(value: Any, minimum: int) -> bool:
    return hasattr(value, "__index__") and operator.index(value) >= minimum
