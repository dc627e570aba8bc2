"""Open a JSON manifest: lines, an array, or one object that has the rows under their ids or in an array."""

import re
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from lowres.config.stage import Source
from lowres.data.containers import json_records, lhotse_pairs
from lowres.data.containers.base import RECORDS_SAMPLED, Choose, Manifest, Records, sampled, with_layout
from lowres.data.fields import Fields, normalize_name
from lowres.data.layouts.messages import LISTS
from lowres.data.layouts.sample import Sample, stated_columns
from lowres.data.layouts.tools import AUDIO_NAMES, RESPONSE_NAMES
from lowres.data.rows import BadRowError
from lowres.data.split_names import is_split_name
from lowres.errors import LowresError
from lowres.files.locations import shown

_LIKE_JSON = re.compile(r"^\s*(\{|\[\s*([\[\]{\"]|$))", re.MULTILINE)
_TWO_LINES = re.compile(r"[^\n]*\}\s*\n\s*\{")
_KEYS_OF_A_ROW = {*AUDIO_NAMES, *RESPONSE_NAMES, *LISTS, "supervisions", "recording", "tracks", "sources"}


def is_json(start: str) -> bool:
    return bool(_LIKE_JSON.search("\n".join(start.split("\n", 3)[:3])))


def open_json(source: Source, start: str, choose: Choose) -> Manifest:
    path, outer_keys = Path(source.path), list[str]()
    stated = {name.partition(".")[0] for name in stated_columns(source.columns).get("audio", ())}
    shape = _shape(source, stated) if start.startswith("{") and not _TWO_LINES.match(start) else None
    texts = (
        json_records.records(path, source.encoding)
        if shape is None
        else json_records.inside_object(path, source.encoding, shape or None, outer_keys)
    )
    first = list(islice(texts, RECORDS_SAMPLED))
    records: Records = chain(first, texts)
    sample = _sample(path, first)
    if not (source.columns or source.format not in (None, "lhotse")) and lhotse_pairs.is_half_of_a_pair(sample.names):
        sample, records = sampled(lhotse_pairs.as_cuts(path, source.encoding, sample.names, chain(first, texts)))
    return replace(with_layout(path, records, choose(sample), sample.names), unread=outer_keys)


def _shape(source: Source, stated: set[str]) -> str | None:
    """Return the key of the array that has the rows, or "" if they are under their ids, or None for any other file."""
    keyed = count = 0
    members = json_records.peek_members(Path(source.path), source.encoding)
    for at, (key, value, in_array) in enumerate(islice(members, RECORDS_SAMPLED)):
        if normalize_name(key) in (*_KEYS_OF_A_ROW, *stated):
            return None
        is_row = value is not None and _is_row(value, stated)
        if in_array and is_row:
            # Looking further means reading the whole array, so it is only done where other splits are likely.
            others = (name for name, first, listed in members if listed and first and _is_row(first, stated))
            if is_split_name(key) and (other := next(others, None)):
                raise LowresError(
                    f"it has rows under both `{key}` and `{other}`", fix="save each split in a file of its own"
                )
            return key
        if keyed == at and (keyed := keyed + (is_row and not in_array)) == 2:
            return ""
        count = at + 1
    return "" if keyed and keyed == count else None


def _is_row(fields: Fields, stated: set[str]) -> bool:
    # LLaMA-Factory's list of datasets gives each a `file_name`.
    audio = AUDIO_NAMES - {"file_name"} if RESPONSE_NAMES.isdisjoint(fields) else AUDIO_NAMES
    return not {*audio, *LISTS, *stated}.isdisjoint(fields)


def _sample(path: Path, first: list[tuple[int, str]]) -> Sample:
    if not first:
        raise LowresError("the array is empty", fix="add rows")
    objects, problems = [], []
    for number, text in first:
        try:
            objects.append(json_records.parse(text))
        except BadRowError as error:
            where = f"{shown(path)}:{number}"
            problems.append(LowresError(str(error), where=where, fix="write a JSON object for each row"))
    if not objects:
        raise problems[0]
    return Sample.of(objects)
