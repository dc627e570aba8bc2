"""Hold a dev set out of `data.train`. The choice depends on the rows' content, and not on the seed or any path."""

import hashlib
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from pyarrow import compute

from lowres.config.stage import DataSpec
from lowres.data.derived import derived, index_of, table_of
from lowres.data.indexing import Indexed
from lowres.data.row_columns import column_values
from lowres.errors import LowresError, counted
from lowres.files.locations import shown
from lowres.files.stamps import digest, short_id

# Neighbouring segments are often padded into each other. They count as one clip if they share more than this.
_MAX_SHARED = 0.2
_VALUES_NAMED = 5


def split_manifests(
    manifests: Sequence[Indexed], spec: DataSpec, split: Literal["train", "eval"], *, whole_recordings: bool = False
) -> tuple[list[Indexed], str]:
    """Return one split's part of each manifest of `data.train`, and a note on what is held out."""
    held_out = cache(lambda: _held_out(manifests, spec, whole_recordings))
    key = [[it.table for it in manifests], spec.eval_fraction, spec.eval_split_by, whole_recordings]

    def part(at: int, name: str) -> Indexed:
        manifest, start = manifests[at], sum(it.rows for it in manifests[:at])
        kept = cache(lambda: held_out()[start : start + manifest.rows] == (name == "eval"))

        def changes() -> dict[str, object]:
            choice = hashlib.sha256(kept().tobytes()).hexdigest()
            return {
                "fingerprint": digest([manifest.fingerprint, choice])[:16],
                "content": digest([manifest.content, choice]),
                "in_other_split": int((~kept()).sum()),
            }

        return derived(manifest, [key, name], lambda: _filtered(table_of(manifest), kept()), changes)

    parts = {name: [part(at, name) for at in range(len(manifests))] for name in {"eval", split}}
    return parts[split], _note(parts["eval"], spec)


def _filtered(table: pa.Table, kept: np.ndarray) -> Iterator[pa.RecordBatch]:
    start = 0
    for batch in table.to_batches():
        yield batch.filter(kept[start : start + batch.num_rows])
        start += batch.num_rows


def _note(held: Sequence[Indexed], spec: DataSpec) -> str:
    rows, total = sum(it.rows for it in held), sum(it.rows + it.in_other_split for it in held)
    text = f"`data.eval_fraction` holds out {rows:,} of {counted(total, 'row')} ({rows / total:.1%})"
    if not spec.eval_split_by:
        return text
    values = sorted({value for it in held for value in _values(it, spec.eval_split_by)})
    more = f" and {len(values) - _VALUES_NAMED:,} more" * (len(values) > _VALUES_NAMED)
    return f"{text}: those whose `{spec.eval_split_by}` is {', '.join(values[:_VALUES_NAMED])}{more}"


def _held_out(manifests: Sequence[Indexed], spec: DataSpec, whole_recordings: bool) -> np.ndarray:
    """Choose the rows. Groups are taken in the order of their hashes, so a few more rows hardly change the choice."""
    count = sum(it.rows for it in manifests)
    rows, keys = _clip_keys(manifests, whole_recordings)
    if spec.eval_split_by:
        _require_column(manifests, spec.eval_split_by)
        # `Ann` and `ann.` are likely one speaker, and keeping two together does no harm.
        hashed = cache(lambda value: short_id(digest([unicodedata.normalize("NFKC", value).casefold().strip(" .")])))
        ranks = np.array([hashed(value) for it in manifests for value in _values(it, spec.eval_split_by)], np.int64)
        rows, keys = np.concatenate([rows, np.arange(count)]), np.concatenate([keys, ranks])
    else:  # a row without audio goes by its position
        ranks = _scrambled(np.arange(count))
        ranks[rows] = keys
    _, groups, sizes = np.unique(_connected(rows, keys, count), return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        shared = "recording" if whole_recordings else "clip"
        shared += f" or their `{spec.eval_split_by}`" * bool(spec.eval_split_by)
        problem = f"`data.train` cannot be split: all its rows belong together, through their {shared}"
        raise LowresError(problem, key="data.eval_fraction", fix="add other rows, or name a dev set in `data.eval`")
    group_ranks = np.full(len(sizes), np.iinfo(np.int64).max)
    np.minimum.at(group_ranks, groups, ranks)
    order = group_ranks.argsort(kind="stable")
    return np.isin(groups, order[_taken(sizes[order].tolist(), (spec.eval_fraction or 0) * count)])


def _taken(sizes: list[int], wanted: float) -> list[int]:
    """Take each group that brings the rows nearer to the number wanted. At least one is taken, and one left."""
    taken: list[int] = []
    for at, size in enumerate(sizes):
        if size < 2 * wanted and len(taken) < len(sizes) - 1:
            taken.append(at)
            wanted -= size
    return taken or [sizes.index(min(sizes))]


def _require_column(manifests: Sequence[Indexed], name: str) -> None:
    for manifest in manifests:
        index = index_of(manifest)
        values = column_values(index, name, "`data.eval_split_by`", key="data.eval_split_by")
        if "" in values:
            where = f"{shown(Path(manifest.file))}:{index.take([values.index('')])[0]['row']}"
            fix = "fill it in: `data.eval_split_by` needs a value in every row"
            raise LowresError(f"this row has no `{name}`", where=where, fix=fix)


def _values(manifest: Indexed, name: str) -> list[str]:
    return column_values(index_of(manifest), name, "`data.eval_split_by`")


def _clip_keys(manifests: Sequence[Indexed], whole_recordings: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each clip's row, and a hash that is the same for clips that share their audio."""
    cells = pa.concat_tables(table_of(it).select(["clips"]) for it in manifests)["clips"]
    rows, clips = compute.list_parent_indices(cells).to_numpy(), compute.list_flatten(cells)
    content, start, samples, speed = (
        compute.struct_field(clips, name).to_numpy() for name in ("content", "start", "samples", "speed")
    )
    # At the file's own speed, so that a clip stays with its faster and slower copies.
    start, length = np.rint(start * speed).astype(np.int64), samples * speed
    order = np.lexsort([start, content])
    first_start = np.zeros(len(rows), np.int64)
    if not whole_recordings:
        first_start[order] = list(_first_overlapping(content[order], start[order], length[order]))
    return rows, _scrambled(content ^ _scrambled(first_start))


def _first_overlapping(content: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Iterator[int]:
    """For clips sorted by file and start, yield the start of the first clip in each one's run of overlapping clips."""
    file, first, end, last_length = None, 0, 0.0, 0.0
    for checksum, start, length in zip(content.tolist(), starts.tolist(), lengths.tolist(), strict=True):
        if checksum != file or end - start <= _MAX_SHARED * min(length, last_length):
            file, first, end = checksum, start, 0
        if start + length > end:
            end, last_length = start + length, length
        yield first


def _scrambled(values: np.ndarray) -> np.ndarray:
    """Hash whole numbers by multiplying and shifting, which gives the same result on any machine."""
    mixed = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return ((mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(4)).astype(np.int64)


def _connected(rows: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """Label each row with the first row that it is linked to, directly or not, by shared keys."""
    labels, (distinct, keys) = np.arange(count), np.unique(keys, return_inverse=True)
    while True:
        lowest, merged = np.full(len(distinct), count), labels.copy()
        np.minimum.at(lowest, keys, labels[rows])
        np.minimum.at(merged, labels[rows], lowest[keys])
        if ((merged := merged[merged]) == labels).all():
            return labels
        labels = merged
