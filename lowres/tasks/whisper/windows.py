"""Gather the timed segments of each recording into windows, labelled as Whisper was trained. Imports no torch."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from math import floor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowres.data.audio import SAMPLE_RATE, Clip
from lowres.data.derived import as_batches, derived, index_of
from lowres.data.examples import group_id
from lowres.data.index import Example, Index
from lowres.data.indexing import CHUNK_ROWS, Indexed
from lowres.data.problems import REFUSALS
from lowres.errors import counted
from lowres.models.whisper.vocabulary import MAX_PAUSE, Vocabulary, separator

# The audio before a recording's first segment is taken as silence if it is no longer than this.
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

    @property
    def skipped(self) -> bool:
        return not self.example["pieces"]


def gathered(manifest: Indexed, vocabulary: Vocabulary, rules: WindowRules) -> Indexed:
    """Return the index of a manifest's windows, given that of its rows. It is kept beside that one."""
    gatherer = cache(lambda: _Gatherer(manifest, vocabulary, rules))
    return derived(
        manifest,
        rules,
        lambda: as_batches(gatherer().windows(), manifest),
        lambda: {"notes": [*manifest.notes, *gatherer().notes()]},
    )


class _Gatherer:
    def __init__(self, manifest: Indexed, vocabulary: Vocabulary, rules: WindowRules) -> None:
        self._vocabulary, self._rules = vocabulary, rules
        self._index = index_of(manifest)
        self._header_length = 2 * bool(vocabulary.languages)
        self._after_unplaced = _after_unplaced_rows(manifest, self._index)
        self._followers = 0  # the windows so far that have text before them
        self.segments = self.made = self.prompted = self.paused = 0

    def notes(self) -> list[str]:
        note = f"gathered {counted(self.segments, 'segment')} into {counted(self.made, 'window')}"
        note += f", {self.prompted:,} with the text before as a prompt" if self.prompted else ""
        note += f"; {self.paused / SAMPLE_RATE:,.1f} s between segments is taken as silence" if self.paused else ""
        return [note] * bool(self.made != self.segments or self.prompted or self.paused)

    def windows(self) -> Iterator[dict[str, Any]]:
        for _, group in groupby(self._sorted_segments(), _recording):
            segments = list(group)
            self.segments += sum(not it.skipped for it in segments)
            # A recording's transcript and its translation are gathered apart.
            for task in dict.fromkeys(tuple(it.header[1:]) for it in segments if not it.skipped):
                for window in self._gather([it for it in segments if it.skipped or tuple(it.header[1:]) == task]):
                    self.made += 1
                    yield window

    def _gather(self, segments: Sequence[_Segment]) -> Iterator[dict[str, Any]]:
        """Split one recording's segments into runs that have only pauses between them."""
        run: list[_Segment] = []
        lead_in = segments[0].position not in self._after_unplaced
        others_end = 0  # until here, there is speech that is not in the run
        for segment in segments:
            if run and not (others_end <= run[-1].end + MAX_OVERLAP and self._follows(run[-1], segment)):
                yield from self._windows_of(run, lead_in=lead_in)
                run, lead_in, others_end = [], False, max(others_end, run[-1].end)
            if segment.example["targets"]:
                run.append(segment._replace(start=max(segment.start, run[-1].end)) if run else segment)
                continue
            lead_in, others_end = False, max(others_end, segment.end)
            if not segment.skipped:  # it is longer than a window, so evaluation takes it whole
                yield dict(segment.example)
        if run:
            yield from self._windows_of(run, lead_in=lead_in)

    def _sorted_segments(self) -> Iterator[_Segment]:
        """Yield the segments by recording and time. Recordings keep the manifest's order, which no move changes."""
        numbers: dict[tuple[Any, ...], int] = {}
        keys = np.zeros((2, len(self._index)), np.int64)
        for segment in self._segments(np.arange(len(self._index))):
            keys[:, segment.position] = segment.start, numbers.setdefault(_recording(segment), len(numbers))
        return self._segments(np.lexsort(keys))

    def _segments(self, positions: np.ndarray) -> Iterator[_Segment]:
        for at in range(0, len(positions), CHUNK_ROWS):
            chunk = positions[at : at + CHUNK_ROWS]
            for position, example in zip(chunk.tolist(), self._index.take(chunk), strict=True):
                clip, labels = example["clips"][0], example["pieces"][1] if example["pieces"] else []
                header, text = labels[: self._header_length], labels[self._header_length + 1 : -2]
                yield _Segment(position, example, header, text, clip["start"], clip["start"] + clip["samples"])

    def _follows(self, before: _Segment, after: _Segment) -> bool:
        """Whether nothing but a pause lies between two segments."""
        close = -MAX_OVERLAP <= after.start - before.end <= MAX_PAUSE and after.end > before.end
        unplaced = not self._after_unplaced.isdisjoint((before.position + 1, after.position))
        return close and bool(after.example["targets"]) and after.header == before.header and not unplaced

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
        between = separator(*self._vocabulary.header_of(labels))
        return dict(first) | {
            "clips": [clip._asdict()],
            "pieces": [[*prompt, self._vocabulary.start], labels],
            "group": group_id([clip]),
            "all_samples": clip.samples,
            "samples": clip.samples,
            "context": len(prompt),
            "targets": len(labels),
            "reference": None if first["reference"] is None else between.join(texts),
        }


def _recording(segment: _Segment) -> tuple[Any, ...]:
    clip = segment.example["clips"][0]
    return clip["path"], clip["channel"], clip["speed"]


def _after_unplaced_rows(manifest: Indexed, index: Index) -> set[int]:
    """Return the positions that follow a skipped row whose times are unknown. Its speech is likely beside them."""
    with Path(manifest.problems.listing).open() as lines:
        named = [it["row"] for it in map(json.loads, lines) if it["file"] == manifest.file and it["kind"] in REFUSALS]
    rows = index.column("row")
    return set(np.searchsorted(rows, np.setdiff1d(named, rows)).tolist())
