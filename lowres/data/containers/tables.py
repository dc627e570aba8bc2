"""CSV and TSV, as programs and spreadsheets save them."""

import csv
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lowres.config.locations import shown
from lowres.config.text_files import MAX_ROW_CHARACTERS, numbered_lines
from lowres.data.fields import Fields, by_plain_name, plain_name
from lowres.data.rows import BadRowError
from lowres.errors import LowresError

DELIMITERS = "\t,;|"
_MOST_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]


def find_header(path: Path, audio_names: Collection[str], delimiters: str) -> Header:
    """The first line that names an audio column or, failing that, the one with the most cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    candidates = [
        Header(
            number,
            delimiter,
            [*map(plain_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))],
        )
        for number, line in islice(numbered_lines(path), _MOST_LINES_ABOVE_HEADER + 1)
        for delimiter in delimiters
    ]
    return max(
        candidates,
        key=lambda it: (len(it.names) > 1 and any(name in audio_names for name in it.names), sum(map(bool, it.names))),
    )


def records(path: Path, header: Header, *, literal_quotes: bool) -> Iterator[tuple[int, Fields | BadRowError]]:
    """Numbered by their first line. An empty cell is None."""
    reader = csv.reader(
        (line for _, line in islice(numbered_lines(path), header.line, None)),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if literal_quotes else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    width, number = len(header.names), header.line + 1
    try:
        for written in reader:
            cells = [cell.strip() or None for cell in written]
            if any(cells[width:]):
                yield (
                    number,
                    BadRowError(
                        f"it has {len(cells)} cells, and the header {width}; quote text that holds {header.delimiter!r}"
                    ),
                )
            elif header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in written):
                raise csv.Error("a quote runs on into the next row")
            elif any(cells) and not _repeats(header, written):
                yield number, by_plain_name([*zip(header.names, cells + [None] * width, strict=False)])
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise LowresError(
            f"the quotes of this row cannot be read ({error})",
            where=f"{shown(path)}:{number}",
            fix="quote the whole cell and double the quotes in it; "
            "in a TSV, `data.format: commonvoice` takes them as text",
        ) from error


def _repeats(header: Header, cells: list[str]) -> bool:
    """As in files that were joined with `cat`."""
    return all(plain_name(cell) == name for cell, name in zip(cells, header.names, strict=False)) and len(cells) > 1
