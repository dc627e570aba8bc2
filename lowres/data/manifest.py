"""Tell what kind of file a manifest is, and open it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from lowres.config.stage import Source
from lowres.data.audio_folders import has_audio_suffix
from lowres.data.containers import arrow, fairseq, folders, json_documents, json_records, kaldi, tables, tars
from lowres.data.containers.base import Manifest, Record, Records, Transcripts
from lowres.data.containers.table_headers import find_header
from lowres.data.layouts.base import Layout
from lowres.data.layouts.choice import choose_layout
from lowres.data.row_columns import as_columns
from lowres.data.rows import BadRowError, Reading, Row
from lowres.data.unread import UnreadKeys
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.files.text import EncodingError, begins_with, first_text

_NAME_THE_ENCODING = (
    "set `data.encoding` to the one that it was saved in, such as cp1252 for Windows in Western languages or gbk for "
    "Chinese; or save it as UTF-8"
)


def open_manifest(source: Source, reading: Reading) -> Manifest:
    """Open one of the sources that `manifests_in` returned."""

    def located(records: Records) -> Records:
        with _explaining_errors(source):
            yield from records

    with _explaining_errors(source):
        manifest = _open(source, reading)
    return replace(manifest, records=located(manifest.records))


def as_row(number: int, record: Record, layout: Layout | None, unread: UnreadKeys, *, columns: bool = False) -> Row:
    """Convert a record to a row, and add its keys that are not read to `unread`."""
    if isinstance(record, BadRowError):
        raise record
    if isinstance(record, Row):
        return record
    assert layout
    fields = json_records.parse(record) if isinstance(record, str) else record
    if keys := layout.unread(fields):
        unread.add(keys, number)
    row = layout.row(fields)
    if not columns:
        return row
    text = as_columns(layout.columns(fields))
    return row._replace(columns=text, parts=tuple(part._replace(columns=text) for part in row.parts))


def _open(source: Source, reading: Reading) -> Manifest:
    path, encoding = Path(source.path), source.encoding
    choose = partial(choose_layout, source=source, reading=reading)
    transcripts = Transcripts(source.prompt or "", reading, source.columns.speaker if source.columns else None)
    if path.name == "wav.scp":
        return kaldi.open_kaldi(path.parent, encoding, transcripts)
    if source.format == "kaldi":
        raise LowresError("`data.format` is kaldi, but this is not a folder with `wav.scp`", fix="name that folder")
    if has_audio_suffix(path.name) and path.is_file():
        raise LowresError("this is audio, and not a manifest", fix="name its folder, with its text in a .txt beside it")
    if path.is_dir() or folders.is_text_of_audio(path):
        return folders.open_folder(path, encoding, transcripts)
    if source.format == "parquet" or begins_with(path, arrow.MAGIC):
        return arrow.open_arrow(path, choose, others=reading.columns)
    if path.name.lower().endswith(tars.SUFFIXES):
        return tars.open_tar(path, encoding, choose)
    start = first_text(path, encoding)
    if not start:
        raise LowresError("the file is empty", fix="add rows")
    if source.format not in ("csv", "tsv") and json_documents.is_json(start):
        return json_documents.open_json(source, start, choose)
    if fairseq.is_fairseq(start) and (path.suffix == ".tsv" or source.format == "fairseq"):
        return fairseq.open_fairseq(path, encoding, transcripts)
    return tables.open_table(path, encoding, find_header(source), choose)


@contextmanager
def _explaining_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except LowresError as error:
        error.where = error.where or shown(Path(source.path))
        error.fix = _NAME_THE_ENCODING if isinstance(error, EncodingError) else error.fix
        raise
