"""Stream a manifest into its index, once. The index is reused until the manifest, its audio or the stage changes."""

import hashlib
import json
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa
from pydantic import Field

from lowres.config.schema import Schema
from lowres.config.stage import DataSpec, Source
from lowres.data.audio_paths import audio_folders
from lowres.data.containers.base import Manifest, Record
from lowres.data.examples import COLUMNS, ExampleChunk, ExampleMaker, ParsedChunk, RowTokenizer
from lowres.data.index import FORMAT_VERSION, Index
from lowres.data.manifest import open_manifest
from lowres.data.pool import Pool
from lowres.data.problems import Problem, Problems, raise_needs
from lowres.data.recording_tables import EarlierCheck, Found, as_it_was, read_table, write_table
from lowres.data.recordings import AudioFinder, Probe, Recording
from lowres.data.rows import AudioSource, Reading
from lowres.data.sources import files_of
from lowres.data.unread import UnreadKeys
from lowres.errors import LowresError, counted, first_few
from lowres.files import locations
from lowres.files.atomic import cache_file
from lowres.files.locations import shown
from lowres.files.stamps import digest, stamps
from lowres.version import __version__

CHUNK_ROWS = 5_000
_CHUNK_CHARACTERS = 4_000_000
_PROBES_AT_A_TIME = 32
_SECONDS_BETWEEN_REPORTS = 10
_AUDIO_STAMPS = ".audio.jsonl"
_RECORDINGS = ".recordings.arrow"
# The cache key has every key of `data` but these, which do not affect an index or enter the key in another form.
_NOT_IN_THE_KEY = {"train", "eval", "bad_rows", "group_by_audio", "too_long", "max_tokens", *Source.model_fields}
_NOT_IN_THE_KEY |= {"eval_fraction", "eval_split_by", "augment"}


class Indexed(Schema):
    """The result of checking and indexing one manifest."""

    file: str
    format: str
    table: str  # an Arrow file of its examples
    table_bytes: int
    rows: int
    fingerprint: str  # of the examples' text, and their clips' file names and lengths
    content: str  # of the examples' text and audio
    recordings: str = ""  # the table of its audio files
    usable_files: int = 0
    gone_bad: int = 0  # of the usable files, those that an earlier check vouches for
    in_other_split: int = 0  # the usable rows that `data.eval_fraction` keeps out of this table
    at_recorded_speed: int = 0  # in a copy for `data.augment.speed`, the rows that could not be changed
    problems: Problems
    notes: list[str]
    unread: dict[str, int] = Field(default={})  # the keys that are not read, each with the first row that has it


def is_current(index: Path) -> bool:
    """Return whether the audio files are unchanged since the index was built. The manifests are not checked."""
    with suppress(LowresError):
        return all(_audio_is_unchanged(part.table) for part in Index(index).parts)
    return False


def indexed(
    source: Source,
    spec: DataSpec,
    tokenizer: RowTokenizer | None,
    tokenizer_digest: str,
    *,
    keeps_text: bool,
    earlier: EarlierCheck | None = None,
    opened: Manifest | None = None,
) -> Indexed:
    """Return a manifest's index from the cache, or build it if it is missing or out of date.

    `opened` has the rows of a source that lowres does not read itself. `tokenizer_digest` must then change with them.
    """
    options = source.model_dump(exclude={"weight"}), spec.model_dump(exclude=_NOT_IN_THE_KEY)
    versions = FORMAT_VERSION, __version__, tokenizer_digest
    files = [*stamps(files_of(source)), earlier and (earlier.manifest, *stamps([earlier.table]))]
    key = digest([versions, options, keeps_text, spec.too_long == "truncate", *files])
    record = locations.indexes() / f"{key}.json"
    with suppress(OSError, ValueError):
        known = Indexed.model_validate_json(record.read_bytes())
        intact = Path(known.table).stat().st_size == known.table_bytes
        intact &= Path(known.problems.listing).exists() and Path(known.recordings).exists()
        if intact and _audio_is_unchanged(known.table):
            return known
    built = _build(source, spec, tokenizer, keeps_text, earlier, opened)
    with cache_file(record) as file:
        file.write(json.dumps(built.model_dump()).encode())
    return built


def _audio_is_unchanged(table: str) -> bool:
    # A table that was made from another has that one's name, and more suffixes.
    listing = Path(table).with_name(Path(table).name.partition(".")[0] + _AUDIO_STAMPS)
    with suppress(OSError, ValueError), listing.open("rb") as file:
        return all(_unchanged(json.loads(line)) for line in file)
    return False


def _unchanged(stamp: str | list) -> bool:
    """Return whether a file still matches its stamp. The stamp of a missing file is just its path."""
    was = stamp if isinstance(stamp, str) else tuple(stamp)
    return next(stamps([Path(was if isinstance(was, str) else was[0])])) == was


class _Tools(NamedTuple):
    """The three steps of indexing, which `Pool` runs in its workers."""

    maker: ExampleMaker
    finder: AudioFinder

    def parse(self, records: list[tuple[int, Record] | Problem]) -> ParsedChunk:
        return self.maker.parse(records)

    def probe(self, origins: list[tuple[AudioSource, Recording | str | None]]) -> list[Probe]:
        return [self.finder.probe(origin, known) for origin, known in origins]

    def make(self, parsed: ParsedChunk, found: list[Recording | str]) -> ExampleChunk:
        return self.maker.make(parsed, found)


def _build(
    source: Source,
    spec: DataSpec,
    tokenizer: RowTokenizer | None,
    keeps_text: bool,
    earlier: EarlierCheck | None,
    opened: Manifest | None,
) -> Indexed:
    reading = tokenizer.reading if tokenizer else Reading()
    reading = reading._replace(keeps_empty=spec.empty_responses == "keep", columns=keeps_text)
    manifest = opened or open_manifest(source, reading)
    folders, unread = audio_folders(manifest.file, manifest.format, source.audio_root), UnreadKeys()
    truncate, features_shape = spec.too_long == "truncate", tokenizer.features_shape if tokenizer else None
    tools = _Tools(
        ExampleMaker(
            str(manifest.file), manifest.layout, tokenizer, spec.max_seconds, truncate, keeps_text, source.channel
        ),
        AudioFinder(folders, spec.audio_remap, spec.allow_commands, spec.features, features_shape),
    )
    # Use a unique name, so that a run which is reading an older index is not disturbed.
    stem = locations.indexes() / uuid.uuid4().hex
    table, listing, audio_stamps = (stem.with_suffix(end) for end in (".arrow", ".problems.jsonl", _AUDIO_STAMPS))
    problems, fingerprint, content, rows = Problems(listing=str(listing)), hashlib.sha256(), hashlib.sha256(), 0
    # The manifest's last check is kept, so that an edit of the manifest or the stage does not read all the audio again.
    last_check = locations.indexes() / f"{digest([FORMAT_VERSION, __version__, source.path])}{_RECORDINGS}"
    chunks = _chunks(manifest)
    first = list(islice(chunks, 2))
    with (
        Pool(tools, processes=len(first) > 1) as pool,
        cache_file(table) as table_file,
        cache_file(listing) as listing_file,
        cache_file(audio_stamps) as stamps_file,
        pa.ipc.new_file(table_file, COLUMNS) as writer,
    ):
        prober = _Prober(pool, stamps_file, read_table(last_check) or {}, earlier)
        parsed = pool.map(_Tools.parse, ((chunk,) for chunk in chain(first, chunks)))
        pieces = pool.map(_Tools.make, ((part, prober.find(part.origins)) for part in parsed))
        for piece in _report_progress(pieces, manifest):
            writer.write_batch(piece.examples)
            fingerprint.update(piece.by_name)
            content.update(piece.by_content)
            rows += piece.examples.num_rows
            raise_needs(problems.needs, piece.needs)
            for key, row in piece.unread.items():
                unread.add([key], row)
            for problem in piece.problems:
                problems.add(problem)
                listing_file.write(json.dumps(problem._asdict()).encode() + b"\n")
    unread.add(manifest.unread, 1)
    for path in (stem.with_suffix(_RECORDINGS), *[last_check] * (earlier is None)):
        write_table(path, prober.found)
    elsewhere = [
        f"found {counted(count, 'audio file')} from {folder}"
        for folder, count in prober.folders.items()
        if folder != folders[0]
    ]
    return Indexed(
        file=str(manifest.file),
        format=manifest.format,
        table=str(table),
        table_bytes=table.stat().st_size,
        rows=rows,
        fingerprint=fingerprint.hexdigest()[:16],
        content=content.hexdigest()[:32],
        recordings=str(stem.with_suffix(_RECORDINGS)),
        usable_files=sum(isinstance(found, Recording) for found in prober.found.values()),
        gone_bad=len(prober.gone_bad),
        problems=problems,
        notes=manifest.notes + elsewhere + _note_on_gone_bad(prober.gone_bad),
        unread=unread.first_rows,
    )


def _note_on_gone_bad(paths: list[str]) -> list[str]:
    listed = first_few([shown(Path(path)) for path in paths])
    return [f"rows are skipped for {counted(len(paths), 'file')} that went bad after this run began:{listed}"] * bool(
        paths
    )


def _chunks(manifest: Manifest) -> Iterator[list[tuple[int, Record] | Problem]]:
    chunk, characters = [], 0
    for item in manifest.records:
        chunk.append(item)
        characters += len(item[1]) if isinstance(item[1], str) else 0
        if len(chunk) == CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


class _Prober:
    """Finds audio files and reads them. Each file is probed once, however many rows name it."""

    def __init__(self, pool: Pool, stamps_file: BinaryIO, last_check: Found, earlier: EarlierCheck | None) -> None:
        self._pool = pool
        self._stamps_file = stamps_file
        self._last_check = last_check
        self._restore = earlier and partial(as_it_was, earlier=read_table(*earlier))
        self.found: dict[AudioSource, Recording | str] = {}
        self.gone_bad: list[str] = []
        self.folders: Counter[Path] = Counter()

    def find(self, origins: list[AudioSource]) -> list[Recording | str]:
        new = [(origin, self._last_check.get(origin)) for origin in origins if origin not in self.found]
        batches = ((new[at : at + _PROBES_AT_A_TIME],) for at in range(0, len(new), _PROBES_AT_A_TIME))
        for (origin, _), probe in zip(new, chain.from_iterable(self._pool.map(_Tools.probe, batches)), strict=True):
            self.found[origin] = found = self._restore(probe, origin) if self._restore else probe.found
            if isinstance(found, Recording) and found != probe.found:
                self.gone_bad.append(found.path)
            self._stamps_file.writelines(json.dumps(stamp).encode() + b"\n" for stamp in probe.stamps)
            self.folders.update([probe.folder] if probe.folder else [])
        return [self.found[origin] for origin in origins]


def _report_progress(pieces: Iterable[ExampleChunk], manifest: Manifest) -> Iterator[ExampleChunk]:
    rows, reported_at = 0, time.monotonic()
    for piece in pieces:
        rows += piece.examples.num_rows
        if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
            reported_at = time.monotonic()
            print(f"checking {shown(manifest.file)}: {rows:,} usable rows so far", file=sys.stderr, flush=True)
        yield piece
