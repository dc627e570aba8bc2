"""Read CSV and TSV files, as programs and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lowres.data.fields import Fields, normalize_keys, normalize_name
from lowres.data.rows import BadRowError
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.files.text import MAX_ROW_CHARACTERS, numbered_lines

DELIMITERS = "\t,;|"
_MAX_LINES_ABOVE_HEADER = 20
_AUDIO_FILE = re.compile(r"\.(wav|flac|mp3|ogg|opus|m4a|webm|sph|aiff?)\b", re.IGNORECASE)


@dataclass(frozen=True)
class TableHeader:
    line: int
    delimiter: str
    names: list[str]


def find_header(path: Path, wanted: list[set[str]], delimiters: str) -> TableHeader:
    """Find the header: the line that has a name from most of the `wanted` sets or, in a tie, has the most cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    candidates = [
        TableHeader(
            number,
            delimiter,
            [*map(normalize_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))],
        )
        for number, line in islice(numbered_lines(path), _MAX_LINES_ABOVE_HEADER + 1)
        for delimiter in delimiters
    ]
    return max(
        candidates,
        key=lambda it: (sum(not names.isdisjoint(it.names) for names in wanted), sum(map(bool, it.names))),
    )


def records(path: Path, header: TableHeader, *, literal_quotes: bool) -> Iterator[tuple[int, Fields | BadRowError]]:
    """Yield each record with the number of its first line. An empty cell is None."""
    reader = csv.reader(
        (line for _, line in islice(numbered_lines(path), header.line, None)),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if literal_quotes else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    width, number = len(header.names), header.line + 1
    try:
        for raw_cells in reader:
            cells = [cell.strip() or None for cell in raw_cells]
            if any(cells[width:]):
                fix = f"quote text that holds {header.delimiter!r}"
                yield number, BadRowError(f"it has {len(cells)} cells, and the header {width}; {fix}")
            elif any("\n" in cell and _contains_next_row(cell, header.delimiter) for cell in raw_cells):
                raise csv.Error("an open quote continues into the next row")
            elif any(cells) and not _repeats_header(header, raw_cells):
                yield number, normalize_keys([*zip(header.names, cells + [None] * width, strict=False)])
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise LowresError(
            f"the quotes of this row cannot be read ({error})",
            where=f"{shown(path)}:{number}",
            fix="quote the whole cell and double the quotes in it; "
            "in a TSV, `data.format: commonvoice` reads quotes as plain text",
        ) from error


def _contains_next_row(cell: str, delimiter: str) -> bool:
    """Return whether a multi-line cell seems to contain the next row, as it does after an unclosed quote."""
    later = cell.partition("\n")[2]
    return delimiter in later and (delimiter == "\t" or bool(_AUDIO_FILE.search(later)))


def _repeats_header(header: TableHeader, cells: list[str]) -> bool:
    """Return whether this row repeats the header, as in files that were joined with `cat`."""
    return all(normalize_name(cell) == name for cell, name in zip(cells, header.names, strict=False)) and len(cells) > 1
