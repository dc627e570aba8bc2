"""The index of a user's task: each example as JSON, with the sizes and the count of targets that the task gave it.

It is made anew for every plan, since the task's code may have changed.
"""

import hashlib
import json
import operator
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from lowres.config.stage import DataSpec
from lowres.data.checking import TASK_FORMAT, CheckedData, check, require_unweighted
from lowres.data.examples import COLUMNS
from lowres.data.index import Example, Index, IndexPart, store
from lowres.data.indexing import CHUNK_ROWS, Indexed
from lowres.data.problems import Problem, Problems
from lowres.data.rows import BadRowError
from lowres.errors import LowresError
from lowres.files import locations
from lowres.files.atomic import cache_file
from lowres.files.locations import matching, shown
from lowres.files.stamps import digest
from lowres.tasks.user.base import Task, defines

_SHARED = ("row", "clips", "group", "all_samples", "samples", "context", "targets", "clip_count")
_COLUMNS = pa.schema(
    [*map(COLUMNS.field, _SHARED), ("position", pa.int64()), ("sizes", pa.list_(pa.int64())), ("own", pa.string())]
)
_FOR_ANY_DATA = ("train", "eval", "bad_rows")
_SAMPLED_BLOCKS, _BLOCK_BYTES = 64, 2**14


def as_given(example: Example) -> dict[str, Any]:
    """What the task sees of a row of the index."""
    return json.loads(example["own"]) | {"file": example["file"], "row": example["row"]}


def read_examples(task: Task, spec: DataSpec, split: Literal["train", "eval"]) -> CheckedData:
    sizer = _Sizer(task)
    if not defines(task, "examples"):
        checked = check(spec, split, None, "", keeps_text=True)
        sized = [sizer.write(_heard(manifest), manifest) for manifest in checked.manifests]
        return CheckedData(spec, sized, checked.weights)
    for key, field in DataSpec.model_fields.items():
        if key not in _FOR_ANY_DATA and getattr(spec, key) != field.default:
            problem = f"`data.{key}` is for manifests, and this task reads its files itself"
            raise LowresError(problem, key=f"data.{key}", fix="remove it")
    require_unweighted(spec, split)
    paths = [(path, it.weight) for it in spec.sources(split) for path in matching(Path(it.path)) or [Path(it.path)]]
    sized = [sizer.write(_listed(task, path), _unread(path)) for path, _ in paths]
    return CheckedData(spec, sized, [weight for _, weight in paths])


def _heard(manifest: Indexed) -> Iterator[Example]:
    for chunk in Index(store([IndexPart(manifest.table, manifest.file)])).in_chunks():
        for row in chunk:
            path = row["clips"][0]["path"] if len(row["clips"]) == 1 else None
            own = {"text": row["reference"], "prompt": row["prompt"], "path": path, "samples": row["samples"]}
            yield {**row, "own": json.dumps(own), "fault": None if path else "a task takes one clip a row"}


def _listed(task: Task, path: Path) -> Iterator[Example]:
    silent = {"file": str(path), "clips": [], "all_samples": 0, "samples": 0, "context": 0, "clip_count": 0}
    for number, example in enumerate(_of_file(task, path), 1):
        try:
            own = json.dumps({**example}, default=lambda value: value.item())
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise LowresError(
                "`examples` must give dicts of numbers, text and lists",
                where=f"{shown(path)}:{number}",
                fix="give what finds the example, such as its number, and read its arrays in `collate`",
            ) from error
        yield silent | {"row": number, "own": own, "fault": None}


def _of_file(task: Task, path: Path) -> Iterator[Mapping[str, Any]]:
    try:
        yield from task.examples(path)
    except BadRowError as error:
        raise LowresError(str(error), where=shown(path), fix="mend the file, or take it out of `data`") from error


def _unread(path: Path) -> Indexed:
    return Indexed(
        file=str(path),
        format=TASK_FORMAT,
        table="",
        table_bytes=0,
        rows=0,
        fingerprint=_sampled(path),
        problems=Problems(listing=""),
        notes=[],
    )


def _sampled(path: Path) -> str:
    """Features may take many gigabytes, so a file is known by its size and blocks from all over it."""
    if path.is_dir():
        return digest([str(it.relative_to(path)), it.stat().st_size] for it in sorted(path.rglob("*")) if it.is_file())
    size, content = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
            file.seek(start)
            content.update(file.read(_BLOCK_BYTES))
    return digest([size, content.hexdigest()])


class _Sizer:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._position = 0
        self._kinds: int | None = None

    def write(self, rows: Iterable[Example], source: Indexed) -> Indexed:
        problems, start = source.problems.model_copy(deep=True), self._position
        listed = [Path(problems.listing).read_bytes()] if problems.listing else []
        sized, said, content = self._sized(rows, problems, listed), hashlib.sha256(), hashlib.sha256()
        batches = []
        while chunk := list(islice(sized, CHUNK_ROWS)):
            batches.append(pa.RecordBatch.from_pylist(chunk, _COLUMNS))
            content.update(batches[-1].serialize())
            # Not the examples' own fields, whose paths change when the data is moved.
            said.update(json.dumps([(row["row"], row["targets"]) for row in chunk]).encode())
        # Named by what it holds, so that a run which is reading another is not disturbed.
        table = locations.indexes() / f"{digest([content.hexdigest(), repr(listed)])}.arrow"
        with cache_file(table) as file, pa.ipc.new_file(file, _COLUMNS) as writer:
            for batch in batches:
                writer.write_batch(batch)
        with cache_file(listing := table.with_suffix(".problems.jsonl")) as file:
            file.writelines(listed)
        return source.changed(
            table=str(table),
            table_bytes=table.stat().st_size,
            rows=self._position - start,
            fingerprint=digest([source.fingerprint, said.hexdigest()])[:16],
            problems=problems.changed(listing=str(listing)),
        )

    def _sized(self, rows: Iterable[Example], problems: Problems, listed: list[bytes]) -> Iterator[dict[str, Any]]:
        for row in rows:
            try:
                if row["fault"]:
                    raise BadRowError(row["fault"])
                given = as_given(row)
                measures = self._checked(self._task.sizes(given), self._task.count_targets(given), given)
            except BadRowError as error:
                problems.add(problem := Problem(row["file"], row["row"], str(error)))
                listed.append(json.dumps(problem._asdict()).encode() + b"\n")
                continue
            yield {"group": self._position, **row, **measures, "position": self._position}
            self._position += 1

    def _checked(self, sizes: Any, targets: Any, example: Mapping[str, Any]) -> dict[str, Any]:
        def refuse(problem: str, fix: str) -> LowresError:
            return LowresError(problem, where=f"{shown(Path(example['file']))}:{example['row']}", fix=fix)

        if not isinstance(sizes, tuple | list) or not sizes or not all(_is_whole(size, 0) for size in sizes):
            raise refuse(f"`sizes` gave {sizes!r}", "return a tuple of whole numbers, such as `(frames,)`")
        self._kinds = self._kinds or len(sizes)
        if len(sizes) != self._kinds:
            raise refuse(f"`sizes` gave {len(sizes)} numbers, after {self._kinds}", "give as many for every example")
        if not _is_whole(targets, 1):
            raise refuse(f"`count_targets` gave {targets!r}", "return 1 or more, or raise lowres.BadRowError")
        return {"sizes": list(map(operator.index, sizes)), "targets": operator.index(targets)}


def _is_whole(value: Any, least: int) -> bool:
    return hasattr(value, "__index__") and operator.index(value) >= least
