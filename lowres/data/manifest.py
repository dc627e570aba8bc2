"""Detect a manifest's format from its content, and open it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from lowres.config.stage import Source
from lowres.data.containers import json_records, kaldi, parquet, tables
from lowres.data.fields import Fields, normalize_name
from lowres.data.layouts.base import Layout
from lowres.data.layouts.columns import AUDIO_NAMES, RESPONSE_NAMES, column_layout
from lowres.data.layouts.lhotse import CutLayout
from lowres.data.layouts.messages import LISTS, MessageLayout
from lowres.data.layouts.transcripts import TranscriptLayout
from lowres.data.problems import Problem
from lowres.data.row_columns import as_columns
from lowres.data.rows import BadRowError, Reading, Row
from lowres.errors import LowresError, counted
from lowres.files.locations import matching, shown
from lowres.files.text import blocks

# A record is JSON text, or fields, or the row or error that its container has already made of it.
Record = str | Fields | Row | BadRowError
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_RECORDS_LOOKED_AT = 100
_LIKE_JSON = re.compile(r"^\s*(\{|\[\s*([\[\]{\"]|$))", re.MULTILINE)
# In these formats, audio paths may be relative to a recipe's folder, somewhere above the manifest.
_SEARCH_PARENT_FOLDERS = ("kaldi", "lhotse", "nemo")


@dataclass(frozen=True)
class Manifest:
    file: Path  # the file that row numbers refer to
    records: Iterator[tuple[int, Record] | Problem]
    layout: Layout | None  # None for Kaldi, whose records are rows
    notes: list[str] = field(default_factory=list)

    @property
    def format(self) -> str:
        return self.layout.name if self.layout else "kaldi"

    @property
    def audio_folders(self) -> list[Path]:
        """The folders in which to look for a relative audio path, in order."""
        folder = self.file.parent
        if self.format == "commonvoice":
            return [folder / "clips", folder]
        return [folder, *(folder.parents if self.format in _SEARCH_PARENT_FOLDERS else ())]


def as_row(record: Record, layout: Layout | None, *, columns: bool = False) -> Row:
    if isinstance(record, BadRowError):
        raise record
    if isinstance(record, Row):
        return record
    assert layout
    row = layout.row(fields := json_records.parse(record) if isinstance(record, str) else record)
    if not columns:
        return row
    text = as_columns(layout.columns(fields))
    return row._replace(columns=text, parts=tuple(part._replace(columns=text) for part in row.parts))


def manifests_in(source: Source) -> list[Source]:
    """Expand a folder or a glob pattern into one source for each manifest. A Kaldi folder gives its `wav.scp`."""
    path = Path(source.path)
    if path.name in kaldi.FILES and path.with_name("wav.scp").is_file():
        path = path.parent
    paths = [path] if path.exists() else matching(path) or [path]
    files = [file for path in paths for file in (_manifests_in_folder(path) if path.is_dir() else [path])]
    return [source.changed(path=str(file)) for file in files]


def files_of(source: Source) -> list[Path]:
    path = Path(source.path)
    return [path.with_name(name) for name in kaldi.FILES] if path.name == "wav.scp" else [path]


def open_manifest(source: Source, reading: Reading) -> Manifest:
    """Open one of the sources that `manifests_in` returned."""
    path = Path(source.path)
    try:
        if path.name == "wav.scp":
            rows = kaldi.rows(path.parent, source.prompt or "", reading)
            return Manifest(kaldi.listing(path.parent), rows, None)
        if source.format == "kaldi":
            raise LowresError("`data.format` is kaldi, but this is not a folder with `wav.scp`", fix="name that folder")
        if source.format == "parquet" or _begins_with(path, parquet.MAGIC):
            names = parquet.column_names(path)
            layout = _as_read(_layout(names, source, reading), names, source, reading)
            records = parquet.records(path, layout.keys, layout.texts, others=reading.columns)
            return Manifest(path, records, layout, [*layout.notes(names)])
        start = next((text for block in blocks(path, 2**16) if (text := block.lstrip())), "")
        if not start:
            raise LowresError("the file is empty", fix="add rows")
        if source.format in ("csv", "tsv") or not _LIKE_JSON.search("\n".join(start.split("\n", 3)[:3])):
            return _open_table(path, source, reading)
        return _open_json(path, source, start, reading)
    except LowresError as error:
        error.where = error.where or shown(path)
        raise


def _manifests_in_folder(folder: Path) -> list[Path]:
    for name in ("wav.scp", *_METADATA):
        if (folder / name).is_file():
            return [folder / name]
    shards = sorted(folder.glob("*.parquet"))
    splits = sorted({shard.name.partition("-")[0] for shard in shards if "-" in shard.name})
    if len(splits) > 1:
        problem = f"this folder holds several splits: {', '.join(splits[:5])}"
        raise LowresError(problem, where=shown(folder), fix=f"name one, as in `{folder.name}/{splits[0]}-*.parquet`")
    if not shards:
        problem = f"this folder has no wav.scp, {', '.join(_METADATA)} or Parquet files"
        raise LowresError(problem, where=shown(folder), fix="name the manifest itself, or the subfolder of one split")
    return shards


def _begins_with(path: Path, magic: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:  # an error is reported later, when it is read as text
        return file.read(len(magic)) == magic
    return False


def _open_table(path: Path, source: Source, reading: Reading) -> Manifest:
    audio = {normalize_name(source.columns.audio)} if source.columns and source.columns.audio else AUDIO_NAMES
    header = tables.find_header(path, [audio, RESPONSE_NAMES], "\t" if source.format == "tsv" else tables.DELIMITERS)
    layout = _as_read(column_layout(header.names, source, reading), header.names, source, reading)
    literal = header.delimiter == "\t" and (source.format == "commonvoice" or "client_id" in header.names)
    above = [f"skipping {counted(header.line - 1, 'line')} above the header"] if header.line > 1 else []
    records = tables.records(path, header, literal_quotes=literal)
    return Manifest(path, records, layout, [*above, *layout.notes(header.names)])


def _open_json(path: Path, source: Source, start: str, reading: Reading) -> Manifest:
    is_document = start.startswith("[") or start.partition("\n")[0].strip() == "{"
    records = (json_records.items if is_document else json_records.lines)(path)
    first = list(islice(records, _RECORDS_LOOKED_AT))
    if not first:
        raise LowresError("the array is empty", fix="add rows")
    objects, problems = [], []
    for number, text in first:
        try:
            objects.append(json_records.parse(text))
        except BadRowError as error:
            where = f"{shown(path)}:{number}"
            problems.append(LowresError(str(error), where=where, fix="write a JSON object for each row"))
    if not objects:
        raise problems[0]
    names = list(dict.fromkeys(name for fields in objects for name in fields))
    try:
        layout = _layout(names, source, reading)
    except LowresError:
        if len(first) == 1 and not start.startswith("["):
            _refuse_wrapper(objects[0])
        raise
    layout = _as_read(layout, names, source, reading)
    return Manifest(path, chain(first, records), layout, [*layout.notes(names)])


def _as_read(layout: Layout, names: list[str], source: Source, reading: Reading) -> Layout:
    return TranscriptLayout.of(layout, names, source.columns) if reading.transcripts else layout


def _layout(names: list[str], source: Source, reading: Reading) -> Layout:
    explicit = (
        (source.columns and source.columns.response)
        or source.format not in (None, "parquet")
        or {"audio", "response"} <= set(names)
    )
    if source.format == "lhotse" or (not explicit and ("supervisions" in names or "tracks" in names)):
        return CutLayout(source.prompt or "", reading)
    if source.format == "messages" or (not explicit and any(name in names for name in LISTS)):
        audio = source.columns.audio if source.columns else None
        return MessageLayout(audio and normalize_name(audio), source.prompt or "", reading)
    lhotse_keys = "recording_id" in names or {"sources", "sampling_rate"} <= set(names)
    if not explicit and lhotse_keys and AUDIO_NAMES.isdisjoint(names):
        raise LowresError(
            f"these are Lhotse's {'supervisions' if 'recording_id' in names else 'recordings'}, not its cuts",
            fix="join the two with `lhotse cut simple -r RECORDINGS -s SUPERVISIONS cuts.jsonl.gz`",
        )
    return column_layout(names, source, reading)


def _refuse_wrapper(fields: Fields) -> None:
    """Raise a clear error if the file's only JSON object contains the rows, or points to them."""
    for name, value in fields.items():
        if isinstance(value, dict) and "file_name" in value:
            raise LowresError(
                "this is LLaMA-Factory's list of datasets", fix=f"name the data itself, {value['file_name']}"
            )
        if isinstance(value, list) and value and isinstance(value[0], dict):
            raise LowresError(f"the rows are inside `{name}` of one JSON object", fix="save that array by itself")
