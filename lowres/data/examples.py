"""Turn rows into examples: find their clips, tokenize their text, and apply the stage's length limits to both."""

import hashlib
import json
import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from lowres.data.audio import SAMPLE_RATE, Clip
from lowres.data.containers.base import Record
from lowres.data.index import Example
from lowres.data.layouts.base import Layout
from lowres.data.manifest import as_row
from lowres.data.problems import Kind, Problem, raise_needs
from lowres.data.recordings import Recording, clip_of
from lowres.data.rows import AudioSource, BadRowError, Exchange, Reading, Row, Segment
from lowres.data.unread import UnreadKeys
from lowres.files.locations import shown

_CLIP = pa.struct(
    {"path": pa.string(), "samples": pa.int64(), "start": pa.int64(), "channel": pa.int16(), "speed": pa.float64()}
    | {"content": pa.int64(), "stamp": pa.int64(), "perturbation": pa.float64()}
)
COLUMNS = pa.schema(
    {
        "row": pa.int64(),
        "clips": pa.list_(_CLIP),
        "pieces": pa.list_(pa.list_(pa.int32())),
        "group": pa.int64(),  # the same for rows with the same clips
        "all_samples": pa.int64(),
        "samples": pa.int64(),  # of the longest clip
        "context": pa.int32(),
        "targets": pa.int32(),
        "clip_count": pa.int32(),
        "asked": pa.int32(),  # the tokens before the last response
        # The original text, which is only stored with `keeps_text`, as for evaluation:
        "prompt": pa.string(),
        "reference": pa.string(),
        "columns": pa.string(),  # see `row_columns`
    }
)


_NO_TEXT = Row((), (Exchange(("", ""), ""),))


class Tokens(NamedTuple):
    pieces: list[list[int]]  # token ids, alternating between context and targets
    context: int
    targets: int
    clips: int  # the number left after truncation
    asked: int = 0
    too_long: str | None = None
    needs_tokens: int = 0  # if it is too long, the `data.max_tokens` that it needs
    warnings: Sequence[tuple[str, Kind]] = ()
    targets_as_written: int = 0  # for the data's fingerprint, if the chat template has rewritten the text


class RowTokenizer(Protocol):
    """Tokenizes a row. It must be picklable, because it is sent to other processes."""

    @property
    def features_shape(self) -> list[int] | None: ...

    @property
    def reading(self) -> Reading: ...

    def __call__(self, row: Row, clips: Sequence[Clip]) -> Tokens: ...


def clips_of(example: Example) -> list[Clip]:
    return [Clip(**clip) for clip in example["clips"]]


def describe(example: Example) -> str:
    """Say where the user can find an example, and how long it is."""
    audio = [shown(Path(clip.path)) for clip in clips_of(example)]
    lengths = f"{example['all_samples'] / SAMPLE_RATE:.2f} s", f"{example['context'] + example['targets']} tokens"
    return f"{shown(Path(example['file']))}:{example['row']} ({', '.join([*audio, *lengths])})"


class ParsedChunk(NamedTuple):
    rows: bytes  # already pickled, so that the main process can pass them on without unpickling each row
    origins: list[AudioSource]
    problems: list[Problem]
    unread: dict[str, int]  # the keys that are not read, each with the first row that has it


class ExampleChunk(NamedTuple):
    examples: pa.RecordBatch
    # The examples' text with their clips' file names, and with their clips' checksums. Each is hashed.
    by_name: bytes
    by_content: bytes
    problems: list[Problem]
    needs: dict[str, float]  # see `Problems`
    unread: dict[str, int]


class _RowAudio(NamedTuple):
    """The results that depend only on a row's audio. All rows with the same audio share them."""

    clips: list[Clip]
    group: int
    lengths: tuple[int, int]  # the samples in all the clips, and in the longest
    by_name: str  # the start of a JSON list, with the clips' file names and positions
    by_content: str  # the files' checksums, and the clips' positions
    problem: tuple[str, Kind] | None
    warnings: Sequence[tuple[str, Kind]]

    @classmethod
    def of(
        cls, clips: list[Clip], problem: tuple[str, Kind] | None, warnings: Sequence[tuple[str, Kind]] = ()
    ) -> "_RowAudio":
        lengths = [clip.samples for clip in clips]
        names = [part for clip in clips for part in (clip.path.rpartition("/")[2], clip.samples, *clip.within_file)]
        by_name = json.dumps(names)[:-1] + ", " * bool(names)
        by_content = str([(clip.content, clip.samples, *clip.within_file) for clip in clips])
        totals = sum(lengths), max(lengths, default=0)
        return cls(clips, group_id(clips), totals, by_name, by_content, problem, warnings)


@dataclass(frozen=True)
class ExampleMaker:
    file: str
    layout: Layout | None
    tokenizer: RowTokenizer | None  # if None, only the audio is checked
    max_seconds: float
    truncate: bool
    keeps_text: bool
    channel: int | None

    @property
    def _marks_skipped(self) -> bool:
        return bool(self.tokenizer and self.tokenizer.reading.times)

    def parse(self, records: list[tuple[int, Record] | Problem]) -> ParsedChunk:
        rows: list[tuple[int, int, list[Any] | None]] = []  # the text is None if the row is unusable
        problems, unread = [], UnreadKeys()
        audio: dict[tuple[Segment, ...], int] = {}
        for item in records:
            if isinstance(item, Problem):
                problems.append(item)
                continue
            try:
                row = as_row(*item, self.layout, unread, columns=self.keeps_text)
                for segments, *text in row.parts or (row,):
                    rows.append((item[0], audio.setdefault(segments, len(audio)), text))
            except BadRowError as error:
                problems.append(Problem(self.file, item[0], str(error)))
                if error.segment and self._marks_skipped:
                    rows.append((item[0], audio.setdefault((error.segment,), len(audio)), None))
        origins = dict.fromkeys(segment.origin for segments in audio for segment in segments)
        return ParsedChunk(pickle.dumps((list(audio), rows)), list(origins), problems, unread.first_rows)

    def make(self, parsed: ParsedChunk, found: list[Recording | str]) -> ExampleChunk:
        """Make a chunk's examples. `found` has a recording, or an error message, for each of `parsed.origins`."""
        recordings, needs = dict(zip(parsed.origins, found, strict=True)), dict[str, float]()
        segment_lists, rows = pickle.loads(parsed.rows)
        all_audio = [self._resolve_audio(segments, recordings, needs) for segments in segment_lists]
        examples, problems = [], list(parsed.problems)
        by_name: list[str] = []
        by_content: list[str] = []
        for number, at, text in rows:
            if text:
                audio, tokens = self._tokenize(row := Row(segment_lists[at], *text), all_audio[at], needs)
                if audio.problem or audio.warnings or row.stray_mark or (tokens and tokens.warnings):
                    problems += self._problems(number, row, audio, tokens)
            if not (text and tokens):
                if not (self._marks_skipped and all_audio[at].clips):
                    continue
                audio, row, tokens = all_audio[at], _NO_TEXT, Tokens([], 0, 0, 1)
            group = audio.group if audio.clips else group_id([self.file, number])
            sizes = *audio.lengths, tokens.context, tokens.targets, tokens.clips or 1
            original = (*_last_exchange(row, tokens), row.columns) if self.keeps_text else (None, None, None)
            examples.append((number, audio.clips, tokens.pieces, group, *sizes, tokens.asked, *original))
            rest = (
                f"{', '.join(map(json.dumps, _fingerprint_text(row)))}, {tokens.targets_as_written or tokens.targets}]"
            )
            by_name += audio.by_name, rest
            by_content += audio.by_content, rest
        problems.sort(key=lambda problem: (problem.file != self.file, problem.row))
        hashed = "".join(by_name).encode(), "".join(by_content).encode()
        return ExampleChunk(_as_batch(examples), *hashed, problems, needs, parsed.unread)

    def _problems(self, number: int, row: Row, audio: _RowAudio, tokens: Tokens | None) -> list[Problem]:
        found = [audio.problem] if audio.problem else []
        if tokens:
            found += [*audio.warnings, *tokens.warnings]
            found += [(f"its prompt holds `{row.stray_mark}`", "stray_mark")] if row.stray_mark else []
        return [Problem(self.file, number, f"{row.name}: " * bool(row.name) + reason, kind) for reason, kind in found]

    def _resolve_audio(
        self, segments: tuple[Segment, ...], recordings: dict[AudioSource, Recording | str], needs: dict[str, float]
    ) -> _RowAudio:
        clips, warnings, limit = [], [], round(self.max_seconds * SAMPLE_RATE)
        problem: tuple[str, Kind] | None = None
        for segment in segments:
            try:
                clip, more = clip_of(segment, recordings[segment.origin], self.channel)
            except BadRowError as error:
                return _RowAudio.of([], (str(error), "bad_rows"))
            if clip.samples > limit:
                lasts = f"the clip lasts {clip.samples / SAMPLE_RATE:.2f} s"
                problem = f"{lasts}, and `data.max_seconds` is {self.max_seconds:g}", "too_long"
                raise_needs(needs, {"data.max_seconds": math.ceil(10 * clip.samples / SAMPLE_RATE) / 10})
                clip = clip._replace(samples=limit)
            clips.append(clip)
            warnings += more
        return _RowAudio.of(clips, problem, warnings)

    def _tokenize(self, row: Row, audio: _RowAudio, needs: dict[str, float]) -> tuple[_RowAudio, Tokens | None]:
        """Tokenize a row. The tokens are None if the row must be left out."""
        if audio.problem and audio.problem[1] == "bad_rows":
            return audio, None
        # Such a row is tokenized too, so that the advice covers both of its limits.
        clip_too_long = audio.problem and not self.truncate
        row = row._replace(is_cut=True) if audio.problem and self.truncate else row
        try:
            tokens = self.tokenizer(row, audio.clips) if self.tokenizer else Tokens([], 0, 0, len(audio.clips))
        except BadRowError as error:
            return audio if clip_too_long else _RowAudio.of([], (str(error), "bad_rows")), None
        if tokens.too_long:
            raise_needs(needs, {"data.max_tokens": tokens.needs_tokens})
            if not clip_too_long:
                audio = _RowAudio.of(audio.clips[: tokens.clips], (tokens.too_long, "too_long"), audio.warnings)
        return audio, None if audio.problem and not self.truncate else tokens


def _as_batch(examples: list[tuple[Any, ...]]) -> pa.RecordBatch:
    columns = dict(zip(COLUMNS.names, zip(*examples, strict=True) if examples else repeat(()), strict=False))
    # Rows with the same audio share its list of clips, which is slow to convert.
    distinct = {id(clips): clips for clips in columns["clips"]}
    places = {key: at for at, key in enumerate(distinct)}
    order = pa.array([places[id(clips)] for clips in columns["clips"]], pa.int32())
    clips = pa.array(list(distinct.values()), COLUMNS.field("clips").type).take(order)
    return pa.record_batch(columns | {"clips": clips}, schema=COLUMNS)


def group_id(identity: list[Any]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=8).digest(), signed=True)


def _last_exchange(row: Row, tokens: Tokens) -> tuple[str, str]:
    trained = [it for at, it in enumerate(row.exchanges) if at not in row.untrained]
    asked, response = trained[len(tokens.pieces) // 2 - 1]
    return "".join(asked), response


def _fingerprint_text(row: Row) -> tuple[Any, ...]:
    """Return a row's text as it goes into the data's fingerprint.

    Finished runs store that fingerprint, so the result must never change for a row that could already be read.
    """
    asked, response = row.exchanges[0]
    if row.speaker:
        return response, row.speaker
    if row.language or row.task:
        return response, row.language, row.task
    if len(row.exchanges) > 1 or row.system is not None or row.input or len(asked) != 2 or asked[0]:
        return row.exchanges, row.system, row.input, *row.untrained
    return asked[1], response
