"""Turn the paths of `lowres generate` into questions: audio files, folders of them, and manifests. Imports no torch."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from lowres.config.stage import DataSpec, Source
from lowres.data.audio import SAMPLE_RATE, Clip, read_header
from lowres.data.audio_folders import audio_files
from lowres.data.audio_paths import audio_folders
from lowres.data.manifest import as_row, open_manifest
from lowres.data.problems import Problem
from lowres.data.recordings import AudioFinder, Recording, clip_of
from lowres.data.rows import AudioSource, BadRowError, Reading, Segment
from lowres.data.sources import manifests_in
from lowres.data.unread import UnreadKeys, is_significant, note_on_unread
from lowres.errors import LowresError, counted, first_few
from lowres.files.locations import MANIFEST_SUFFIXES, absolute, shown
from lowres.inference.questions import Question, asking


def is_manifest(path: Path) -> bool:
    if path.is_dir():
        shards = (it for end in ("parquet", "arrow") for it in path.glob(f"*.{end}") if it.stem != "metadata")
        has_only_tars = {it.suffix for it in path.glob("*")} == {".tar"}
        return (path / "wav.scp").is_file() or any(shards) or has_only_tars
    return path.suffix.lower() in MANIFEST_SUFFIXES


@dataclass(frozen=True)
class InputReader:
    prompt: str | None
    transcribes: bool
    data_spec: Callable[[], DataSpec]  # how to read a manifest
    note: Callable[[str], None]
    channel: int | None = None  # for audio files that no manifest names
    for_ltu_as: bool = False
    keeps_text: bool = False  # a row keeps its response, if it has one

    def read(self, path: Path) -> Iterator[Question | LowresError]:
        """Yield a question for each recording or row, or the reason why it cannot be asked."""
        try:
            if is_manifest(path):
                spec = self.data_spec().changed(train=str(absolute(path)))
                for source in manifests_in(spec.sources("train")[0].changed(prompt=self.prompt)):
                    yield from self._rows(source, spec)
            elif path.is_dir():
                audio, others = audio_files(path)
                if others:
                    listed = first_few(list(map(str, others)), 3)
                    self.note(f"leaving out {counted(len(others), 'file')} with no ending of an audio file:{listed}")
                yield from (self._file(it, it.relative_to(path)) for it in audio)
            else:
                yield self._file(path, Path(path.name))
        except LowresError as error:
            yield error

    def _file(self, path: Path, name: Path) -> Question | LowresError:
        try:
            recording = Recording(str(path), read_header(path), 0, 0)
            clip = self._clip(Segment(AudioSource(str(path))), recording, self.channel)
        except BadRowError as error:
            return LowresError(str(error), where=shown(path))
        except LowresError as error:
            return error
        return Question((clip,), asking(self.prompt), str(path), {"audio": str(path)}, name=name)

    def _clip(self, segment: Segment, recording: Recording | str, channel: int | None) -> Clip:
        clip, warnings = clip_of(segment, recording, channel)
        for text, kind in warnings:
            if kind != "misstated":
                self.note(text + "; `--set data.channel=0` uses only the first" * (kind == "cancels"))
        return clip

    def _rows(self, source: Source, spec: DataSpec) -> Iterator[Question | LowresError]:
        reading = Reading(keeps_empty=True, transcripts=self.transcribes, columns=True, unanswered=True)
        manifest, unread = open_manifest(source, reading), UnreadKeys()
        file = shown(manifest.file)
        for text in manifest.notes:
            self.note(f"{file}: {text}")
        folders = audio_folders(manifest.file, manifest.format, source.audio_root)
        probe = cache(AudioFinder(folders, spec.audio_remap, spec.allow_commands).probe)
        item, texts = None, _texts(source) if self.keeps_text else {}
        for item in manifest.records:
            if isinstance(item, Problem):
                yield LowresError(str(item))
                continue
            number, record = item
            try:
                row = as_row(number, record, manifest.layout, unread, columns=True)
                clips = [self._clip(segment, probe(segment.origin).found, source.channel) for segment in row.segments]
            except BadRowError as error:
                yield LowresError(str(error), where=f"{file}:{number}")
                continue
            paths = [shown(Path(clip.path)) for clip in clips]
            fields: dict[str, Any] = {"audio": paths[0] if len(paths) == 1 else paths, "file": file, "row": number}
            if len(clips) == 1 and row.segments[0].offset is not None:
                fields |= {
                    "start": clips[0].start / SAMPLE_RATE,
                    "end": (clips[0].start + clips[0].samples) / SAMPLE_RATE,
                }
            if self.transcribes:
                row = row._replace(exchanges=asking(self.prompt).exchanges)
            else:
                fields["prompt"] = "".join(row.exchanges[-1].asked)
            if response := texts.get((number, row.segments)):
                row = row._replace(exchanges=(row.exchanges[-1]._replace(response=response),))
            name = Path(Path(paths[0]).name if paths else file)
            columns = json.loads(row.columns or "{}")
            # In some formats, `input` is a part of the prompt.
            is_spoken = self.for_ltu_as and (manifest.format == "ltu" or "input" in unread.first_rows)
            spoken = str(columns["input"]) if is_spoken and columns.get("input") is not None else None
            yield Question(tuple(clips), row, f"{file}:{number}", fields, columns, name, row.input or spoken)
        if item is None:
            raise LowresError("it has no rows", where=file, fix="add rows")
        # The other columns are saved with the answers, so they need no note.
        unused = (key for key in unread.first_rows if not (self.for_ltu_as and key == "input"))
        if significant := list(filter(is_significant, unused)):
            self.note(f"{file}: {note_on_unread(significant, manifest.format)}")


def _texts(source: Source) -> dict[tuple[int, tuple[Segment, ...]], str]:
    """Read the responses of the rows that have one. Any fault is reported when the rows are read without them."""
    texts = {}
    with suppress(LowresError):
        manifest = open_manifest(source, Reading(keeps_empty=True))
        for number, record in (item for item in manifest.records if not isinstance(item, Problem)):
            with suppress(BadRowError):
                row = as_row(number, record, manifest.layout, UnreadKeys())
                texts[number, row.segments] = row.exchanges[-1].response
    return texts
