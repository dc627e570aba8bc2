"""Gather the timed segments of each recording into windows, labelled as Whisper was trained. Imports no torch."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from math import floor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lowres.data.audio import SAMPLE_RATE, Clip
from lowres.data.examples import COLUMNS, group_id
from lowres.data.index import Example, Index, IndexPart, store
from lowres.data.indexing import CHUNK_ROWS, Indexed
from lowres.errors import counted
from lowres.files.atomic import cache_file
from lowres.files.stamps import digest
from lowres.models.whisper.vocabulary import Vocabulary

# The audio between two segments is taken as silence if it is no longer than this. More may be speech without a row.
MAX_PAUSE = 5 * SAMPLE_RATE
# The same before a recording's first segment. Decoding allows no later first time.
MAX_LEAD_IN = SAMPLE_RATE
# Segments may overlap by this much, since times are rounded and padded. More is two voices at once.
MAX_OVERLAP = SAMPLE_RATE // 4


class WindowRules(NamedTuple):
    samples: int
    max_labels: int  # with the prompt
    previous_text_share: float
    # A window's audio goes on into a segment that does not fit, of which only the start time is labelled.
    cuts_segments: bool


class _Segment(NamedTuple):
    position: int
    example: Example
    header: list[int]
    text: list[int]
    start: int  # in samples
    end: int


def gathered(manifest: Indexed, vocabulary: Vocabulary, rules: WindowRules) -> Indexed:
    """Return the index of a manifest's windows, given that of its rows. It is kept beside that one."""
    record = Path(manifest.table).with_suffix(f".{digest(rules)}.json")
    table = record.with_suffix(".arrow")
    with suppress(OSError, ValueError):
        known = Indexed.model_validate_json(record.read_bytes())
        if table.stat().st_size == known.table_bytes:
            return known
    gatherer, rows = _Gatherer(manifest, vocabulary, rules), 0
    windows = gatherer.windows()
    with cache_file(table) as file, pa.ipc.new_file(file, COLUMNS) as writer:
        while chunk := list(islice(windows, CHUNK_ROWS)):
            writer.write_batch(pa.RecordBatch.from_pylist(chunk, COLUMNS))
            rows += len(chunk)
    note = f"{counted(manifest.rows, 'segment')} are gathered into {counted(rows, 'window')}"
    note += f", {gatherer.prompted:,} with the text before as a prompt" if gatherer.prompted else ""
    note += f"; {gatherer.paused / SAMPLE_RATE:,.1f} s between segments is taken as silence" if gatherer.paused else ""
    notes = [*manifest.notes, *[note] * bool(rows != manifest.rows or gatherer.prompted or gatherer.paused)]
    built = manifest.changed(table=str(table), table_bytes=table.stat().st_size, rows=rows, notes=notes)
    with cache_file(record) as file:
        file.write(json.dumps(built.model_dump()).encode())
    return built


class _Gatherer:
    def __init__(self, manifest: Indexed, vocabulary: Vocabulary, rules: WindowRules) -> None:
        self._vocabulary, self._rules = vocabulary, rules
        self._index = Index(store([IndexPart(manifest.table, manifest.file)]))
        self._header_length = 2 * bool(vocabulary.languages)
        with Path(manifest.problems.listing).open() as lines:
            problems = (it for it in map(json.loads, lines) if it["kind"] != "misstated")
            self._dropped = sorted(it["row"] for it in problems if it["file"] == manifest.file)
        self._followers = 0  # the windows so far that have text before them
        self.prompted = self.paused = 0

    def windows(self) -> Iterator[dict[str, Any]]:
        for _, segments in groupby(self._sorted_segments(), self._recording):
            run: list[_Segment] = []
            lead_in = True
            for segment in segments:
                if not segment.example["targets"]:  # it is longer than a window, so evaluation takes it whole
                    yield dict(segment.example)
                    continue
                if run and not self._follows(run[-1], segment):
                    yield from self._windows_of(run, lead_in=lead_in)
                    run, lead_in = [], False
                run.append(segment._replace(start=max(segment.start, run[-1].end)) if run else segment)
            if run:
                yield from self._windows_of(run, lead_in=lead_in)

    def _recording(self, segment: _Segment) -> tuple[Any, ...]:
        """A recording's transcript and its translation are gathered apart."""
        (clip,) = segment.example["clips"]
        return clip["path"], clip["channel"], clip["speed"], *segment.header[1:]

    def _sorted_segments(self) -> Iterator[_Segment]:
        """Yield the segments by recording and time. Recordings keep the manifest's order, which no move changes."""
        numbers: dict[tuple[Any, ...], int] = {}
        keys = np.zeros((2, len(self._index)), np.int64)
        for segment in self._segments(np.arange(len(self._index))):
            keys[:, segment.position] = segment.start, numbers.setdefault(self._recording(segment), len(numbers))
        return self._segments(np.lexsort(keys))

    def _segments(self, positions: np.ndarray) -> Iterator[_Segment]:
        for at in range(0, len(positions), CHUNK_ROWS):
            chunk = positions[at : at + CHUNK_ROWS]
            for position, example in zip(chunk.tolist(), self._index.take(chunk), strict=True):
                (clip,), labels = example["clips"], example["pieces"][1]
                header, text = labels[: self._header_length], labels[self._header_length + 1 : -2]
                yield _Segment(position, example, header, text, clip["start"], clip["start"] + clip["samples"])

    def _follows(self, before: _Segment, after: _Segment) -> bool:
        """Whether nothing but a pause lies between two segments. A skipped row between them would be speech."""
        first, last = sorted((before.example["row"], after.example["row"]))
        skipped = bisect_right(self._dropped, first - 1) < bisect_right(self._dropped, last)
        neighbours = abs(after.position - before.position) == 1
        close = -MAX_OVERLAP <= after.start - before.end <= MAX_PAUSE and after.end > before.end
        return close and after.header == before.header and not (skipped and neighbours)

    def _windows_of(self, run: Sequence[_Segment], *, lead_in: bool) -> Iterator[dict[str, Any]]:
        """Each window starts where the last whole segment of the one before ended, as it does in decoding."""
        vocabulary, rules = self._vocabulary, self._rules
        start, at = 0 if lead_in and run[0].start <= MAX_LEAD_IN else run[0].start, 0
        self.paused += run[-1].end - start - sum(segment.end - segment.start for segment in run)
        before: list[int] = []
        while at < len(run):
            start, first = max(start, run[at].end - rules.samples), at
            timed: list[int] = []
            limit, room = start + rules.samples, rules.max_labels - self._header_length - 1
            while at < len(run) and run[at].end <= limit and (at == first or len(timed + run[at].text) + 2 <= room):
                segment, at = run[at], at + 1
                if segment.text:
                    timed += [
                        vocabulary.time(segment.start - start),
                        *segment.text,
                        vocabulary.time(segment.end - start),
                    ]
            end, labels = run[at - 1].end, timed or [vocabulary.time(0)]
            if rules.cuts_segments and timed and len(timed) < room and at < len(run) and run[at].end > limit:
                end = limit
                labels = timed + [vocabulary.time(run[at].start - start)] * bool(run[at].text and run[at].start < limit)
            labels = [*run[first].header, *labels, vocabulary.end]
            yield self._example(run[first:at], start, end, self._prompt(before, len(labels)), labels)
            start, before = run[at - 1].end, (before + timed)[-vocabulary.max_labels :]

    def _prompt(self, before: list[int], labels: int) -> list[int]:
        """Return the text before as a prompt, for evenly spaced windows. Decoding gives it half of the positions."""
        room = min(self._vocabulary.max_labels // 2 - 1, self._rules.max_labels - labels - 1)
        if not before or room < 1:
            return []
        share, self._followers = self._rules.previous_text_share, self._followers + 1
        if floor(self._followers * share + 0.5) == self.prompted:
            return []
        self.prompted += 1
        return [self._vocabulary.previous, *before[-room:]]

    def _example(
        self, segments: Sequence[_Segment], start: int, end: int, prompt: list[int], labels: list[int]
    ) -> dict[str, Any]:
        first = segments[0].example
        clip = Clip(**first["clips"][0])._replace(start=start, samples=end - start)
        texts = [segment.example["reference"].strip() for segment in segments if segment.example["reference"]]
        return dict(first) | {
            "clips": [clip],
            "pieces": [[*prompt, self._vocabulary.start], labels],
            "group": group_id([clip]),
            "all_samples": clip.samples,
            "samples": clip.samples,
            "context": len(prompt),
            "targets": len(labels),
            "reference": None if first["reference"] is None else " ".join(texts),
        }
