"""Index the data of a user's task: each example as JSON, with the sizes and the target count that the task gave it.

The index is rebuilt for every plan, since the task's code may have changed.
"""

import hashlib
import json
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from lowres.config.stage import DataSpec
from lowres.data.audio import samples_at
from lowres.data.checking import CheckedData, check, require_unweighted
from lowres.data.derived import index_of
from lowres.data.examples import COLUMNS
from lowres.data.index import Example
from lowres.data.indexing import CHUNK_ROWS, Indexed
from lowres.data.problems import Problem, Problems
from lowres.data.recording_tables import EarlierCheck, manifest_number
from lowres.data.rows import BadRowError
from lowres.data.sources import paths_of
from lowres.errors import LowresError
from lowres.files import locations
from lowres.files.atomic import cache_file
from lowres.files.locations import shown
from lowres.files.stamps import digest
from lowres.tasks.user.base import FrontEnd, Task, defines, front_end_of, shape_of
from lowres.tasks.user.own_files import read_own_file, require_usable_keys

_SHARED = ("row", "clips", "group", "all_samples", "samples", "context", "targets", "clip_count", "columns")
_COLUMNS = pa.schema(
    [*map(COLUMNS.field, _SHARED), ("position", pa.int64()), ("sizes", pa.list_(pa.int64())), ("own", pa.string())]
)


def user_example(example: Example) -> dict[str, Any]:
    """Convert a row of the index to the example that the user's task sees."""
    return json.loads(example["own"]) | {"file": example["file"], "row": example["row"]}


def count_frames(front_end: FrontEnd, samples: int) -> int:
    """Count the frames of a clip that has this many samples at 16 kHz. Raises BadRowError if there are none."""
    frames, _ = shape_of(front_end, samples_at(samples, front_end.sample_rate))
    if frames < 1:
        raise BadRowError("the clip is too short for one frame of the front end")
    return frames


def read_examples(
    task: Task, spec: DataSpec, split: Literal["train", "eval"], earlier: Path | None = None
) -> CheckedData:
    indexer = IndexWriter(task)
    if not defines(task, "examples"):
        checked = check(spec, split, None, "", keeps_text=True, earlier=earlier)
        sized = [indexer.write(_manifest_rows(manifest), manifest) for manifest in checked.manifests]
        return replace(checked, manifests=sized)
    require_usable_keys(task, spec, split)
    require_unweighted(spec, split)
    sources = [it.changed(path=str(path)) for it in spec.sources(split) for path in paths_of(it)]
    sized = []
    for source in sources:
        # A run's table of recordings counts only the files that have clips.
        number = manifest_number("train" if spec.eval_fraction else split, sum(bool(it.recordings) for it in sized))
        rows, checked_file = read_own_file(task, source, spec, EarlierCheck(earlier, number) if earlier else None)
        sized.append(indexer.write(rows, checked_file))
    return CheckedData(spec, sized, [it.weight for it in sources]).part(split)


def _manifest_rows(manifest: Indexed) -> Iterator[Example]:
    for chunk in index_of(manifest).in_chunks():
        for row in chunk:
            path = row["clips"][0]["path"] if len(row["clips"]) == 1 else None
            fields = {"text": row["reference"], "prompt": row["prompt"], "path": path, "samples": row["samples"]}
            yield {**row, "own": json.dumps(fields), "fault": None if path else "a task takes one clip per row"}


class IndexWriter:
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
                measures = self._measured(row)
            except BadRowError as error:
                problems.add(problem := Problem(row["file"], row["row"], str(error)))
                lines.append(json.dumps(problem._asdict()).encode() + b"\n")
                continue
            yield {"group": self._position, **row, **measures, "position": self._position}
            self._position += 1

    def at_speed(self, example: dict[str, Any], _: float) -> Example | None:
        """Ask the task about an example whose clip has a new speed. Return None if it rejects the new length."""
        if example["clips"]:
            example["own"] = json.dumps(json.loads(example["own"]) | {"samples": example["samples"]})
        try:
            return example | self._measured(example)
        except BadRowError:
            return None

    @cached_property
    def _front_end(self) -> FrontEnd | None:
        return front_end_of(self._task)

    def _measured(self, row: Example) -> dict[str, Any]:
        given = user_example(row)
        if row["clips"] and self._front_end:
            given["frames"] = count_frames(self._front_end, row["samples"])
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
