"""The layout of Lhotse's cuts."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from lowres.data.fields import (
    KEEP_EMPTY_HINT,
    Fields,
    nested_value,
    objects_of,
    required_text,
    response_of,
    text_of,
    time_of,
    value_of,
)
from lowres.data.layouts.base import Layout
from lowres.data.layouts.turns import around_clip, stray_mark
from lowres.data.rows import AudioSource, BadRowError, Exchange, Reading, Row, Segment

# How far a supervision may extend beyond its cut, because of rounding.
_TOLERANCE_SECONDS = 0.05
_KEYS = (
    "type", "tracks", "start", "duration", "channel",
    *(f"supervisions.{key}" for key in ("start", "duration", "channel")),
    *(f"recording.{key}" for key in ("sources.type", "sources.channels", "sources.source", "transforms")),
)  # fmt: skip
_PROMPTS = tuple(
    f"{owner}custom.{key}"
    for owner in ("", "supervisions.")
    for key in ("context", "question", "prompt", "instruction")
)
_LABELS = {"language": "in several languages", "speaker": "of several speakers"}
_SYSTEM = "custom.system_prompt"


class _Supervision(NamedTuple):
    start: float
    duration: float
    text: str
    language: str | None
    speaker: str | None = None


@dataclass(frozen=True)
class CutLayout(Layout):
    stated_prompts: list[str] | None  # the keys that `data.columns` names
    stated_response: str | None
    prompt: str
    reading: Reading
    name = "lhotse"

    @property
    def keys(self) -> Collection[str]:
        labels = [f"supervisions.{it}" for it in _LABELS if _reads(self.reading, it)]
        return {*_KEYS, self.stated_response or "supervisions.text", *labels, *self.prompts, _SYSTEM}

    @property
    def prompts(self) -> Collection[str]:
        return self.stated_prompts or _PROMPTS

    def unread(self, fields: Fields) -> list[str]:
        rivals = [] if self.stated_prompts else list(self._prompts(fields))[1:]
        values = {key: nested_value(fields, key) for key in self.prompts if key.startswith("supervisions.")}
        later = [
            key
            for key, each in values.items()
            if isinstance(each, list) and any(it not in (None, each[0]) for it in each)
        ]
        return [*super().unread(fields), *rivals, *later]

    def row(self, fields: Fields) -> Row:
        kind = text_of(fields, "type") or ("MixedCut" if "tracks" in fields else "Cut")
        if kind not in ("Cut", "MonoCut", "MultiCut"):
            raise BadRowError(f"a {kind} is not supported; write its audio out with Lhotse's `save_audios`")
        recording = value_of(fields, "recording")
        if not isinstance(recording, dict):
            raise BadRowError("a cut with no `recording` is not supported: the audio is needed, not only features")
        duration = time_of(fields, "duration")
        origin, channel = _source(recording, _channels(fields) or ["0"])
        segment = Segment(origin, time_of(fields, "start") or 0.0, duration, channel, _speed(recording))
        try:
            spoken = self._stated_text(fields, duration) or _supervisions(fields, duration, self.reading)
        except BadRowError as error:
            raise error.about(segment) from None
        if not (self.reading.times and spoken):
            return self._prompted(self._row(segment, spoken), fields)
        return Row((), (), parts=tuple(self._part(segment, it) for it in spoken))

    def columns(self, fields: Fields) -> Fields:
        """The cut's own fields, and those that Lhotse keeps in its first supervision and under `custom`."""
        first = (objects_of(fields, "supervisions") or [{}])[0]
        custom = [it["custom"] for it in (first, fields) if isinstance(it.get("custom"), dict)]
        named = {name: first[name] for name in ("speaker", "gender", "language", "recording_id") if name in first}
        return {name: value for part in (*custom, named, fields) for name, value in part.items()}

    def _stated_text(self, fields: Fields, duration: float | None) -> list[_Supervision]:
        """Return the response that `data.columns` names, as a supervision of the whole cut."""
        if not (name := self.stated_response) or name == "supervisions.text":
            return []
        value = nested_value(fields, name)
        items = value if isinstance(value, list) else [value]
        texts = (response_of({name: item}, name, keeps_empty=self.reading.keeps_empty) for item in items)
        return [_Supervision(0.0, duration or 0.0, " ".join(texts), None)]

    def _prompts(self, fields: Fields) -> Fields:
        """Return the cut's prompts by their keys. Among supervisions, the first one's counts."""
        values = {key: nested_value(fields, key.replace("supervisions.", "supervisions.0.")) for key in self.prompts}
        return {key: value for key, value in values.items() if value is not None}

    def _prompted(self, row: Row, fields: Fields) -> Row:
        found = self._prompts(fields) | {_SYSTEM: nested_value(fields, _SYSTEM)}
        *prompts, system = (text_of(found, key) for key in found)
        if prompts:
            asked = around_clip("\n".join(filter(None, prompts if self.stated_prompts else prompts[:1])))
            row = row._replace(exchanges=(row.exchanges[0]._replace(asked=asked),), stray_mark=stray_mark(*asked))
        return row._replace(system=system or None)

    def _part(self, cut: Segment, spoken: _Supervision) -> Row:
        row = self._row(cut._replace(offset=(cut.offset or 0.0) + spoken.start, duration=spoken.duration), [spoken])
        return row._replace(name=f"only its supervision at {spoken.start:g} s")

    def _row(self, segment: Segment, spoken: list[_Supervision]) -> Row:
        labels: dict[str, Any] = {}
        for label, several in _LABELS.items():
            values = sorted(set(filter(None, (getattr(it, label) for it in spoken))))
            if len(values) > 1:
                raise BadRowError(f"its supervisions are {several}: {', '.join(values)}")
            labels[label] = next(iter(values), None)
        exchange = Exchange(around_clip(self.prompt), " ".join(it.text for it in spoken if it.text))
        return Row((segment,), (exchange,), **labels)


def _reads(reading: Reading, label: str) -> bool:
    return reading.transcripts and label in reading.labels


def _source(recording: Fields, wanted: list[Any]) -> tuple[AudioSource, int | None]:
    for source in objects_of(recording, "sources"):
        available = source.get("channels")
        if not isinstance(available, list) or not all(one in available for one in wanted):
            continue
        kind = required_text(source, "type")
        if kind not in ("file", "command"):
            raise BadRowError(
                f"audio from a `{kind}` source is not supported; write it out with Lhotse's `save_audios`"
            )
        if len(wanted) in (1, len(available)):
            origin = AudioSource(required_text(source, "source"), is_command=kind == "command")
            return origin, available.index(wanted[0]) if len(wanted) == 1 else None
    raise BadRowError("only one channel, or all those of one file, are supported")


def _speed(recording: Fields) -> float:
    speed = 1.0
    for transform in objects_of(recording, "transforms"):
        name, settings = required_text(transform, "name"), transform.get("kwargs")
        if name == "Speed" and isinstance(settings, dict):
            speed *= time_of(settings, "factor") or 0
        elif name != "Resample":
            raise BadRowError(f"the `{name}` transform is not supported; apply it with Lhotse's `save_audios`")
    if not 0.1 <= speed <= 10:
        raise BadRowError(f"a speed of {speed:g} is not supported")
    return speed


def _channels(fields: Fields) -> list[Any]:
    channel = value_of(fields, "channel")
    return channel if isinstance(channel, list) else [channel] * (channel is not None)


def _supervisions(fields: Fields, duration: float | None, reading: Reading) -> list[_Supervision]:
    spoken = []
    for supervision in objects_of(fields, "supervisions"):
        channels = _channels(supervision)
        if channels and _channels(fields) and not any(channel in _channels(fields) for channel in channels):
            continue  # it is on a channel that the cut does not use
        start = time_of(supervision, "start") or 0.0
        end = start + (time_of(supervision, "duration") or 0.0)
        if start < -_TOLERANCE_SECONDS or (duration and end > duration + _TOLERANCE_SECONDS):
            raise BadRowError("a supervision reaches outside the cut, so some of its text is not in the audio")
        text = "" if reading.unanswered else response_of(supervision, "text", keeps_empty=reading.keeps_empty)
        labels = (text_of(supervision, it) if _reads(reading, it) else None for it in _LABELS)
        spoken.append(_Supervision(max(start, 0.0) if reading.times else start, end - start, text, *labels))
    if not (spoken or reading.keeps_empty):
        raise BadRowError(f"the cut has no supervision, and so no text{KEEP_EMPTY_HINT}")
    return sorted(spoken, key=lambda it: it.start)
