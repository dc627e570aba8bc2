"""Rows as examples: their clips found, their text tokenized, and both held to the stage's limits."""

import hashlib
import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from lowres.data.audio import SAMPLE_RATE, Clip
from lowres.data.index import Example
from lowres.data.layouts.base import Layout
from lowres.data.manifest import Record, as_row
from lowres.data.problems import Kind, Problem
from lowres.data.recordings import Recording, clip_of
from lowres.data.rows import AudioSource, BadRowError, Row, Segment

_CLIP = pa.struct(
    {"path": pa.string(), "samples": pa.int64(), "start": pa.int64(), "channel": pa.int16(), "speed": pa.float64()}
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
        # As written, and only in evaluation's data:
        "prompt": pa.string(),
        "reference": pa.string(),
    }
)


class Tokens(NamedTuple):
    pieces: list[list[int]]  # by turns what is given, and what is to be predicted
    context: int
    targets: int
    clips: int  # that are left after truncation
    asked: int = 0
    too_long: str | None = None


class RowTokenizer(Protocol):
    """It is sent to other processes."""

    @property
    def features_shape(self) -> list[int] | None: ...

    def __call__(self, row: Row, clips: Sequence[Clip]) -> Tokens: ...


def clips_of(example: Example) -> list[Clip]:
    return [Clip(**clip) for clip in example["clips"]]


class Parsed(NamedTuple):
    rows: bytes  # pickled here, so that the process in between need not look at them
    origins: list[AudioSource]
    problems: list[Problem]


class Piece(NamedTuple):
    examples: pa.RecordBatch
    said: bytes  # what the examples say, for the fingerprint
    problems: list[Problem]


class _Heard(NamedTuple):
    """What follows from a row's audio alone, and so serves all the rows that have that audio."""

    clips: list[Clip]
    group: int
    lengths: tuple[int, int]  # of all the clips, and of the longest
    named: list[Any]  # for the fingerprint
    problem: tuple[str, Kind] | None

    @classmethod
    def of(cls, clips: list[Clip], problem: tuple[str, Kind] | None) -> "_Heard":
        lengths = [clip.samples for clip in clips]
        named = [part for clip in clips for part in (clip.path.rpartition("/")[2], clip.samples, *clip.within_file)]
        return cls(clips, _group(clips), (sum(lengths), max(lengths, default=0)), named, problem)


@dataclass(frozen=True)
class ExampleMaker:
    file: str
    layout: Layout | None
    tokenizer: RowTokenizer | None  # with None, only the audio is checked
    max_seconds: float
    truncate: bool
    keeps_text: bool

    def parse(self, records: list[tuple[int, Record] | Problem]) -> Parsed:
        rows, problems = [], []
        audio: dict[tuple[Segment, ...], int] = {}
        for item in records:
            if isinstance(item, Problem):
                problems.append(item)
                continue
            try:
                segments, *text = as_row(item[1], self.layout)
                rows.append((item[0], audio.setdefault(segments, len(audio)), text))
            except BadRowError as error:
                problems.append(Problem(self.file, item[0], str(error)))
        origins = dict.fromkeys(segment.origin for segments in audio for segment in segments)
        return Parsed(pickle.dumps((list(audio), rows)), list(origins), problems)

    def make(self, parsed: Parsed, found: list[Recording | str]) -> Piece:
        """`found` has an answer for each of the origins."""
        recordings = dict(zip(parsed.origins, found, strict=True))
        audio, rows = pickle.loads(parsed.rows)
        all_heard = [self._hear(segments, recordings) for segments in audio]
        examples, said, problems = [], [], list(parsed.problems)
        for number, at, text in rows:
            row = Row(audio[at], *text)
            heard, tokens = self._tokenize(row, all_heard[at])
            if heard.problem:
                problems.append(Problem(self.file, number, *heard.problem))
            if tokens:
                group = heard.group if heard.clips else _group([self.file, number])
                sizes = *heard.lengths, tokens.context, tokens.targets, tokens.clips or 1
                written = _last_exchange(row, tokens) if self.keeps_text else (None, None)
                examples.append((number, heard.clips, tokens.pieces, group, *sizes, tokens.asked, *written))
                said.append(json.dumps([*heard.named, *_text(row), tokens.targets]))
        columns = [pa.array([example[at] for example in examples], kind) for at, kind in enumerate(COLUMNS.types)]
        problems.sort(key=lambda problem: (problem.file != self.file, problem.row))
        return Piece(pa.record_batch(columns, schema=COLUMNS), "".join(said).encode(), problems)

    def _hear(self, segments: tuple[Segment, ...], recordings: dict[AudioSource, Recording | str]) -> _Heard:
        clips, limit = [], round(self.max_seconds * SAMPLE_RATE)
        problem: tuple[str, Kind] | None = None
        for segment in segments:
            try:
                clip, remark = clip_of(segment, recordings[segment.origin])
            except BadRowError as error:
                return _Heard.of([], (str(error), "bad_rows"))
            if clip.samples > limit:
                lasts = f"the clip lasts {clip.samples / SAMPLE_RATE:.2f} s"
                problem = f"{lasts}, and `data.max_seconds` is {self.max_seconds:g}", "too_long"
                clip = clip._replace(samples=limit)
            elif remark:
                problem = problem or (remark, "misstated")
            clips.append(clip)
        return _Heard.of(clips, problem)

    def _tokenize(self, row: Row, heard: _Heard) -> tuple[_Heard, Tokens | None]:
        """With no tokens, the row is left out."""
        kind = heard.problem and heard.problem[1]
        if kind == "bad_rows" or (kind == "too_long" and not self.truncate):
            return heard, None
        try:
            tokens = self.tokenizer(row, heard.clips) if self.tokenizer else Tokens([], 0, 0, len(heard.clips))
        except BadRowError as error:
            return _Heard.of([], (str(error), "bad_rows")), None
        if tokens.too_long:
            return _Heard.of(
                heard.clips[: tokens.clips], (tokens.too_long, "too_long")
            ), tokens if self.truncate else None
        return heard, tokens


def _group(identity: list[Any]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=8).digest(), signed=True)


def _last_exchange(row: Row, tokens: Tokens) -> tuple[str, str]:
    asked, response = row.exchanges[len(tokens.pieces) // 2 - 1]
    return "".join(asked), response


def _text(row: Row) -> tuple[Any, ...]:
    """Finished runs hold a digest of this, so it must never change for a row that could be read before."""
    asked, response = row.exchanges[0]
    if len(row.exchanges) > 1 or row.system is not None or row.input or len(asked) != 2 or asked[0]:
        return row.exchanges, row.system, row.input
    return asked[1], response
