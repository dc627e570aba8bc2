"""Join Lhotse's supervisions with their recordings, into one cut for each supervision."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lowres.data.containers import json_records
from lowres.data.containers.base import Records
from lowres.data.fields import Fields, required_text
from lowres.data.layouts.tools import AUDIO_NAMES
from lowres.data.rows import BadRowError
from lowres.errors import LowresError
from lowres.files.locations import shown


def recordings_of(supervisions: Path) -> Path:
    return supervisions.with_name(supervisions.name.replace("supervision", "recording"))


def is_half_of_a_pair(names: Sequence[str]) -> bool:
    return AUDIO_NAMES.isdisjoint(names) and ("recording_id" in names or {"sources", "sampling_rate"} <= set(names))


def as_cuts(path: Path, encoding: str | None, names: Sequence[str], supervisions: Iterator[tuple[int, str]]) -> Records:
    partner = recordings_of(path)
    if "recording_id" not in names:
        own = path.name.replace("recording", "supervision") if "recording" in path.name else "supervisions.jsonl.gz"
        raise LowresError("these are Lhotse's recordings, not its cuts", fix=f"name their supervisions, such as {own}")
    if partner == path or not partner.is_file():
        both = "supervisions.jsonl.gz and recordings.jsonl.gz" if partner == path else f"{path.name} and {partner.name}"
        problem = "these are Lhotse's supervisions, not its cuts, and their recordings are not beside them"
        raise LowresError(problem, fix=f"keep the two in one folder, as {both}")
    recordings = {}
    for number, text in json_records.records(partner, encoding):
        try:
            fields = json_records.parse(text)
            recordings[required_text(fields, "id")] = fields
        except BadRowError as error:
            raise LowresError(str(error), where=f"{shown(partner)}:{number}", fix="copy it again") from error
    return ((number, _cut(text, recordings)) for number, text in supervisions)


def _cut(text: str, recordings: dict[str, Fields]) -> Fields | BadRowError:
    try:
        supervision = json_records.parse(text)
        name = required_text(supervision, "recording_id")
    except BadRowError as error:
        return error
    if name not in recordings:
        return BadRowError(f"the recordings have none with the id {name}")
    span = {key: supervision[key] for key in ("id", "start", "duration", "channel") if key in supervision}
    return span | {"supervisions": [supervision | {"start": "0"}], "recording": recordings[name]}
