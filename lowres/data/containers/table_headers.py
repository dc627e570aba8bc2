"""Find a table's header, or tell the columns of a known corpus that has none."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path
from statistics import mean

from lowres.config.stage import Source
from lowres.data.audio_folders import has_audio_suffix
from lowres.data.fields import normalize_name
from lowres.data.layouts.messages import LISTS
from lowres.data.layouts.sample import stated_columns
from lowres.data.layouts.tools import AUDIO_NAMES, RESPONSE_NAMES
from lowres.files.text import MAX_ROW_CHARACTERS, numbered_lines

_DELIMITERS = "\t,;|"
_MAX_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class TableHeader:
    line: int  # 0 if the file has none
    delimiter: str
    names: list[str]
    quoted: bool = True  # else quotation marks are text
    escape: str | None = None
    format: str | None = None


def _names_one_text_twice(cells: list[str]) -> bool:
    return not cells[2] or SequenceMatcher(None, cells[1].lower()[:200], cells[2].lower()[:200], False).ratio() > 0.4


_FLEURS = ["id", "audio", "raw_transcription", "transcription", "characters", "num_samples", "gender"]
# Each has a test that most rows must pass, beside having as many cells as there are names.
_WITHOUT_HEADER: tuple[tuple[TableHeader, Callable[[list[str]], bool]], ...] = (
    (
        TableHeader(0, "\t", _FLEURS, False, format="fleurs"),
        lambda row: has_audio_suffix(row[1]),
    ),
    (TableHeader(0, "|", ["audio", "raw_text", "text"], False, format="ljspeech"), _names_one_text_twice),
    (TableHeader(0, "|", ["audio", "text"], False, format="ljspeech"), lambda row: not re.search("[\t;,]", row[0])),
    (TableHeader(0, "\t", ["audio", "text"]), lambda row: has_audio_suffix(row[0]) and not row[1].isdecimal()),
)


def find_header(source: Source) -> TableHeader:
    """Find the header: the line that names both audio and a response or, in a tie, has the most cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = list(islice(numbered_lines(Path(source.path), source.encoding), _MAX_LINES_ABOVE_HEADER + 1))
    stated = stated_columns(source.columns)
    audio, responses = set(stated.get("audio", (*AUDIO_NAMES, *LISTS))), {*RESPONSE_NAMES, *stated.get("response", ())}
    candidates = (
        TableHeader(number, delimiter, [*map(normalize_name, _split(line, delimiter))])
        for number, line in lines
        for delimiter in ("\t" if source.format == "tsv" else _DELIMITERS)
    )

    def roles(header: TableHeader) -> int:
        return sum(not names.isdisjoint(header.names) for names in (audio, responses))

    header = max(candidates, key=lambda it: (roles(it), sum(map(bool, it.names))))
    # A row's text may be a column's name, as in a corpus of single words.
    if roles(header) < (1 if header.line == 1 else 2) and (known := _known_columns([line for _, line in lines])):
        # These corpora quote no cells. A copy that a spreadsheet has saved does, and doubles their quotes.
        lines_with_doubled = ('""' in line for _, line in numbered_lines(Path(source.path), source.encoding))
        return replace(known, quoted=known.quoted or any(lines_with_doubled))
    if header.delimiter == "\t" and {"n_frames", "tgt_text"} <= set(header.names):  # fairseq
        return replace(header, quoted=False, escape="\\")
    is_common_voice = header.delimiter == "\t" and (source.format == "commonvoice" or "client_id" in header.names)
    return replace(header, quoted=not is_common_voice)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _known_columns(lines: list[str]) -> TableHeader | None:
    for header, test in _WITHOUT_HEADER:
        rows = [[cell.strip() for cell in line.strip().split(header.delimiter)] for line in lines if line.strip()]
        if rows and mean(len(row) == len(header.names) and test(row) for row in rows) > 0.5:
            return header
    return None
