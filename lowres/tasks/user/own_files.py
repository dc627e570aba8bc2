"""Read the files and folders that a task lists with `examples`, and check their clips as those of a manifest."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from lowres.config.stage import DataSpec, Source
from lowres.data.checking import TASK_FORMAT
from lowres.data.containers.base import Manifest
from lowres.data.derived import index_of
from lowres.data.index import Example
from lowres.data.indexing import Indexed, indexed
from lowres.data.layouts.segments import with_times
from lowres.data.problems import Problems
from lowres.data.recording_tables import EarlierCheck
from lowres.data.row_columns import as_columns
from lowres.data.rows import AudioSource, BadRowError, Exchange, Row, Segment
from lowres.data.sources import paths_of
from lowres.errors import LowresError
from lowres.files.checksums import files_checksum
from lowres.files.locations import shown
from lowres.files.stamps import digest
from lowres.tasks.user.base import Task

_KEYS_FOR_ANY_DATA = ("train", "eval", "bad_rows", "eval_fraction", "eval_split_by")
_KEYS_FOR_CLIPS = ("max_seconds", "too_long", "channel", "augment", "audio_root", "audio_remap")
_SAMPLED_BLOCKS, _BLOCK_BYTES = 64, 2**14


def require_usable_keys(task: Task, spec: DataSpec, split: Literal["train", "eval"]) -> None:
    """Refuse a key of `data` that would have no effect."""
    keys = [key for key, field in DataSpec.model_fields.items() if getattr(spec, key) != field.default]
    # A dev set need not have clips because the training data does.
    of_clips = any(key in _KEYS_FOR_CLIPS for key in keys) and (split == "eval" or _has_clips(task, spec))
    for key in keys:
        if key not in _KEYS_FOR_ANY_DATA and not (key in _KEYS_FOR_CLIPS and of_clips):
            reason = "manifests, and this task reads its files itself"
            reason += " and finds no clips in them" * (key in _KEYS_FOR_CLIPS)
            raise LowresError(f"`data.{key}` is for {reason}", key=f"data.{key}", fix="remove it")


def _has_clips(task: Task, spec: DataSpec) -> bool:
    paths = (path for split in spec.splits for source in spec.sources(split) for path in paths_of(source))
    return any(audio for path in paths for _, audio in _examples(task, path))


def read_own_file(
    task: Task, source: Source, spec: DataSpec, earlier: EarlierCheck | None
) -> tuple[Iterator[Example], Indexed]:
    """Return the rows of one file or folder, but for those whose clips are unusable, and the result of the check."""
    path = Path(source.path)
    examples = list(_examples(task, path))
    clips = {number: audio for number, (_, audio) in enumerate(examples, 1) if audio}
    if not clips:
        return _rows(path, examples, {}), _without_clips(path)
    no_text = (Exchange(("", ""), ""),)
    records = ((number, Row((audio,), no_text)) for number, audio in clips.items())
    manifest = Manifest(path, TASK_FORMAT, records)
    checked = indexed(source, spec, None, digest([clips]), keeps_text=False, earlier=earlier, opened=manifest)
    usable = {row["row"]: row for chunk in index_of(checked).in_chunks() for row in chunk}
    # The clips are left out, so that a run can resume after one has gone bad. Their folders may be their labels.
    files, listed = _files_in(path) if path.is_dir() else [path], {Path(it.origin.text) for it in clips.values()}
    names = [str(it.relative_to(path)) for it in files]
    content = digest([checked.content, names, files_checksum([it for it in files if it not in listed])])
    return _rows(path, examples, usable), checked.changed(fingerprint=content, content=content)


def _examples(task: Task, path: Path) -> Iterator[tuple[str, Segment | None]]:
    """Yield each example's fields as JSON, and its clip if it has one."""
    for number, example in enumerate(_task_examples(task, path), 1):
        try:
            fields = {**example}
            audio = str(fields.pop("audio")) if isinstance(fields.get("audio"), Path) else None
            own = json.dumps(fields, default=lambda value: value.item())
            yield own, _segment(audio, json.loads(own)) if audio else None
        except BadRowError as error:
            raise LowresError(str(error), where=f"{shown(path)}:{number}", fix="fix the task's `examples`") from error
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise LowresError(
                "`examples` must give dicts of numbers, text and lists, and a Path only as `audio`",
                where=f"{shown(path)}:{number}",
                fix="give a reference to the example, such as its number, and read its arrays in `collate`",
            ) from error


def _segment(audio: str, fields: Mapping[str, Any]) -> Segment:
    # A manifest's other names for times, such as `start`, may be the task's own fields.
    return with_times(Segment(AudioSource(audio)), {key: fields.get(key) for key in ("offset", "duration")})


def _rows(path: Path, examples: list[tuple[str, Segment | None]], usable: Mapping[int, Example]) -> Iterator[Example]:
    no_audio = {"clips": [], "all_samples": 0, "samples": 0, "context": 0, "clip_count": 0}
    for number, (own, audio) in enumerate(examples, 1):
        fields = json.loads(own)
        row = {"file": str(path), "row": number, "own": own, "columns": as_columns(fields), "fault": None}
        if not audio:
            yield no_audio | row
        elif found := usable.get(number):
            clip = {"path": found["clips"][0]["path"], "samples": found["samples"]}
            yield {**found, **row, "own": json.dumps(fields | clip)}


def _task_examples(task: Task, path: Path) -> Iterator[Mapping[str, Any]]:
    try:
        yield from task.examples(path)
    except BadRowError as error:
        raise LowresError(str(error), where=shown(path), fix="fix the file, or remove it from `data`") from error


def _without_clips(path: Path) -> Indexed:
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
