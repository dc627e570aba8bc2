"""What a container gives: a file's records, and what is known about them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from lowres.data.fields import KEEP_EMPTY_HINT, Fields
from lowres.data.layouts.base import Layout
from lowres.data.layouts.sample import Sample
from lowres.data.layouts.turns import around_clip
from lowres.data.problems import Problem
from lowres.data.row_columns import as_columns
from lowres.data.rows import BadRowError, Exchange, Reading, Row, Segment
from lowres.errors import LowresError, suggest

# A record is JSON text, or fields, or the row or error that its container has already made of it.
Record = str | Fields | Row | BadRowError
Records = Iterator[tuple[int, Record] | Problem]
RECORDS_SAMPLED = 100
# Chooses the layout for a file that has these keys and first records.
Choose = Callable[[Sample], Layout]


@dataclass(frozen=True)
class Manifest:
    file: Path  # the file or folder that row numbers refer to
    format: str
    records: Records
    layout: Layout | None = None  # None if the records are rows
    notes: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # beside the keys that `layout` finds in the records


def with_layout(file: Path, records: Records, layout: Layout, names: Sequence[str], *notes: str) -> Manifest:
    return Manifest(file, layout.name, records, layout, [*notes, *layout.notes(names)])


def sampled(records: Records) -> tuple[Sample, Records]:
    """Return a sample of records that are fields, and all the records again."""
    first = list(islice(records, RECORDS_SAMPLED))
    objects = [item[1] for item in first if isinstance(item[1], dict)]
    return Sample.of(objects), chain(first, records)


@dataclass(frozen=True)
class Transcripts:
    """Makes the rows of a container that only has a text for each segment."""

    prompt: str
    reading: Reading
    speaker: str | None = None  # `data.columns.speaker`

    def row(self, segment: Segment, text: str | None, lack: str, columns: Fields, name: str = "") -> Row | BadRowError:
        """`lack` is the reason to give if the text is missing or empty."""
        reading = self.reading
        if not (text or (text is not None and reading.keeps_empty) or reading.unanswered):
            return BadRowError(lack + KEEP_EMPTY_HINT * (text is not None)).about(segment)
        exchange = Exchange(around_clip(self.prompt), text or "")
        row = Row((segment,), (exchange,), name=name, speaker=self._speaker(columns) if reading.speakers else None)
        return row._replace(columns=as_columns(columns)) if reading.columns else row

    def _speaker(self, columns: Fields) -> str | None:
        names = dict.fromkeys([*columns, "speaker"])
        if self.speaker and self.speaker not in names:
            problem = f"`data.columns.speaker` is `{self.speaker}`, and there is no such column"
            raise LowresError(problem, fix=suggest(self.speaker, names))
        return columns.get(self.speaker or "speaker")
