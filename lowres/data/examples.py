"""Rows as examples: their clips found, their text tokenized, and both held to the stage's limits."""

import hashlib
import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from lowres.data.audio import SAMPLE_RATE, Clip
from lowres.data.index import Example
from lowres.data.layouts.base import Layout
from lowres.data.manifest import Record, as_row
from lowres.data.problems import Problem
from lowres.data.recordings import Recording, clip_of
from lowres.data.rows import BadRowError, Origin, Row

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
    }
)


class Tokens(NamedTuple):
    pieces: list[list[int]]  # by turns what is given, and what is to be predicted
    context: int
    targets: int
    clips: int  # that are left after truncation
    too_long: str | None = None


class RowTokenizer(Protocol):
    """It is sent to other processes."""

    def __call__(self, row: Row, clips: Sequence[Clip]) -> Tokens: ...


def clips_of(example: Example) -> list[Clip]:
    return [Clip(**clip) for clip in example["clips"]]


class Parsed(NamedTuple):
    rows: bytes  # pickled here, so that the process in between need not look at them
    origins: list[Origin]
    problems: list[Problem]


class Piece(NamedTuple):
    examples: pa.RecordBatch
    said: bytes  # what the examples say, for the fingerprint
    problems: list[Problem]


@dataclass(frozen=True)
class ExampleMaker:
    file: str
    layout: Layout | None
    tokenizer: RowTokenizer | None  # with None, only the audio is checked
    max_seconds: float
    truncate: bool

    def parse(self, records: list[tuple[int, Record] | Problem]) -> Parsed:
        rows, problems = [], []
        for item in records:
            if isinstance(item, Problem):
                problems.append(item)
                continue
            try:
                rows.append((item[0], as_row(item[1], self.layout)))
            except BadRowError as error:
                problems.append(Problem(self.file, item[0], str(error)))
        origins = dict.fromkeys(segment.origin for _, row in rows for segment in row.segments)
        return Parsed(pickle.dumps(rows), list(origins), problems)

    def make(self, parsed: Parsed, found: list[Recording | str]) -> Piece:
        """`found` has an answer for each of the origins."""
        recordings = dict(zip(parsed.origins, found, strict=True))
        examples, said, problems = [], [], list(parsed.problems)
        for number, row in pickle.loads(parsed.rows):
            try:
                clips, problem = self._clips(number, row, recordings)
                if problem and problem.kind == "too_long" and not self.truncate:
                    problems.append(problem)
                    continue
                tokens = self.tokenizer(row, clips) if self.tokenizer else Tokens([], 0, 0, len(clips))
            except BadRowError as error:
                problems.append(Problem(self.file, number, str(error)))
                continue
            if problem := Problem(self.file, number, tokens.too_long, "too_long") if tokens.too_long else problem:
                problems.append(problem)
            if tokens.too_long and not self.truncate:
                continue
            del clips[tokens.clips :]
            lengths = [clip.samples for clip in clips]
            sizes = max(lengths, default=0), tokens.context, tokens.targets, max(len(clips), 1)
            examples.append(
                (number, clips, tokens.pieces, _group(tuple(clips) or (self.file, number)), sum(lengths), *sizes)
            )
            said.append(json.dumps(_content(row, clips, tokens.targets)))
        columns = [pa.array([example[at] for example in examples], kind) for at, kind in enumerate(COLUMNS.types)]
        problems.sort(key=lambda problem: (problem.file != self.file, problem.row))
        return Piece(pa.record_batch(columns, schema=COLUMNS), "".join(said).encode(), problems)

    def _clips(
        self, number: int, row: Row, recordings: dict[Origin, Recording | str]
    ) -> tuple[list[Clip], Problem | None]:
        clips, problem, limit = [], None, round(self.max_seconds * SAMPLE_RATE)
        for segment in row.segments:
            if isinstance(recording := recordings[segment.origin], str):
                raise BadRowError(recording)
            clip, remark = clip_of(segment, recording)
            if clip.samples > limit:
                reason = (
                    f"the clip lasts {clip.samples / SAMPLE_RATE:.2f} s, and `data.max_seconds` is {self.max_seconds:g}"
                )
                clip, problem = clip._replace(samples=limit), Problem(self.file, number, reason, "too_long")
            elif remark:
                problem = problem or Problem(self.file, number, remark, "misstated")
            clips.append(clip)
        return clips, problem


@lru_cache(2**14)
def _group(identity: tuple[Any, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=8).digest(), signed=True)


def _content(row: Row, clips: list[Clip], targets: int) -> list[Any]:
    """Finished runs hold a digest of this, so it must never change for a row that could be read before."""
    named = [part for clip in clips for part in (clip.path.rpartition("/")[2], clip.samples, *clip.within_file)]
    (asked, response), *later = row.exchanges
    if later or row.system is not None or row.input or len(asked) != 2 or asked[0]:
        return [*named, row.exchanges, row.system, row.input, targets]
    return [*named, asked[1], response, targets]
