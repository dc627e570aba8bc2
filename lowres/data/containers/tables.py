"""Read CSV and TSV files, as programs and spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from lowres.data.containers.base import RECORDS_SAMPLED, Choose, Manifest, with_layout
from lowres.data.containers.table_headers import TableHeader
from lowres.data.fields import Fields, normalize_keys, normalize_name
from lowres.data.layouts.sample import Sample
from lowres.data.rows import BadRowError
from lowres.errors import LowresError, counted
from lowres.files.locations import shown
from lowres.files.text import numbered_lines

_AUDIO_FILE = re.compile(r"\.(wav|flac|mp3|ogg|opus|m4a|webm|sph|aiff?)\b", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?\d*,\d+(e[-+]?\d+)?", re.IGNORECASE)
_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
# Files with these delimiters are often written with no quoting at all.
_SELDOM_QUOTED = "\t|"


class _QuoteError(LowresError):
    def __init__(self, path: Path, line: int, reason: object) -> None:
        fix = "put the whole cell in quotes, and double each quote inside it"
        super().__init__(f"the quotes of this row cannot be read ({reason})", where=f"{shown(path)}:{line}", fix=fix)
        self.line = line


def open_table(path: Path, encoding: str | None, header: TableHeader, choose: Choose) -> Manifest:
    notes = [f"skipping {counted(header.line - 1, 'line')} above the header"] if header.line > 1 else []
    if not header.line:
        notes.append(f"it has no header, and its columns are taken as {', '.join(f'`{it}`' for it in header.names)}")
    if header.quoted and header.delimiter in _SELDOM_QUOTED:
        try:
            for _ in _cells(path, encoding, header):
                pass
        except _QuoteError as error:
            header = replace(header, quoted=False)
            notes.append(f"its quotation marks are read as text, since those of line {error.line} enclose no cell")
    first = islice(_records(path, encoding, header, ()), RECORDS_SAMPLED)
    layout = choose(Sample(header.names, [fields for _, fields in first if isinstance(fields, dict)], is_table=True))
    manifest = with_layout(path, _records(path, encoding, header, layout.times), layout, header.names, *notes)
    return replace(manifest, format=header.format or manifest.format)


def _records(
    path: Path, encoding: str | None, header: TableHeader, numbers: Collection[str]
) -> Iterator[tuple[int, Fields | BadRowError]]:
    """Yield each record with the number of its first line. An empty cell is None."""
    width, numeric = len(header.names), [at for at, name in enumerate(header.names) if name in numbers]
    for number, raw_cells in _cells(path, encoding, header):
        cells = [cell.strip() or None for cell in raw_cells]
        if any(cells[width:]):
            hint = f"quote text that holds {header.delimiter!r}" if header.quoted else f"remove a {header.delimiter!r}"
            yield number, BadRowError(f"it has {len(cells)} cells, and the header {width}; {hint}")
        elif any(cells) and not _repeats_header(header, raw_cells):
            if header.format == "ljspeech" and width == 3 and not any(cells[2:]):  # its text needed no normalizing
                cells[2:] = cells[1:2]
            cells += [None] * width
            for at in numeric:
                cells[at] = _with_decimal_point(cells[at], header.delimiter)
            yield number, normalize_keys([*zip(header.names, cells, strict=False)])


def _cells(path: Path, encoding: str | None, header: TableHeader) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        (line for _, line in islice(numbered_lines(path, encoding), header.line, None)),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if header.quoted else csv.QUOTE_NONE,
        escapechar=header.escape,
        skipinitialspace=True,
        strict=True,
    )
    number = header.line + 1
    try:
        for cells in reader:
            after = header.line + reader.line_num + 1
            if after > number + 1 and any(_contains_next_row(cell, header.delimiter) for cell in cells):
                raise csv.Error("an open quote continues into the next row")
            yield number, cells
            number = after
    except csv.Error as error:
        raise _QuoteError(path, number, error) from error


def _with_decimal_point(cell: str | None, delimiter: str) -> str | None:
    """Spreadsheets use semicolons where the comma is the decimal mark. Elsewhere, 1,500 is left to be refused."""
    if cell and _DECIMAL_COMMA.fullmatch(cell) and (delimiter == ";" or not _MAY_BE_THOUSANDS.fullmatch(cell)):
        return cell.replace(",", ".") + "0" * ("e" not in cell.lower())  # so that it cannot look like thousands
    return cell


def _contains_next_row(cell: str, delimiter: str) -> bool:
    """Return whether a multi-line cell seems to contain the next row, as it does after an unclosed quote."""
    if "\n" not in cell or delimiter not in cell:
        return False
    return (delimiter in _SELDOM_QUOTED and delimiter in cell.partition("\n")[2]) or bool(_AUDIO_FILE.search(cell))


def _repeats_header(header: TableHeader, cells: list[str]) -> bool:
    """Return whether this row repeats the header, as in files that were joined with `cat`."""
    return all(normalize_name(cell) == name for cell, name in zip(cells, header.names, strict=False)) and len(cells) > 1
