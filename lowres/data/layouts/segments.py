"""Read which audio a record names: a path, an object with a path and perhaps times, or a list of these."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from lowres.config.stage import TimeUnit
from lowres.data.fields import Fields, required_text, time_of, unpacked
from lowres.data.rows import AudioSource, BadRowError, Samples, Segment

PATH_KEYS = ("path", "file", "url", "audio", "audio_url", "audio_filepath", "audio_path")
# fairseq writes a segment's first sample and its length after the path.
_SLICE = re.compile(r"(.+\.(\w+)):(\d+):(\d+)")


_UNIT_IN_NAME: dict[str, TimeUnit] = {"ms": "milliseconds", "sample": "samples", "samples": "samples"}
# The times that an object may have beside its path.
_STARTS = ("offset", "start", "start_time", "begin_time", "start_ms", "start_sample")
_ENDS = ("end", "stop", "end_time", "end_ms", "end_sample")
OBJECT_KEYS = frozenset({*PATH_KEYS, *_STARTS, *_ENDS, "duration"})


class TimeKey(NamedTuple):
    name: str
    unit: TimeUnit = "seconds"

    @classmethod
    def of_name(cls, name: str, stated: TimeUnit | None, default: TimeUnit = "seconds") -> "TimeKey":
        return cls(name, stated or _UNIT_IN_NAME.get(re.split("[._]", name)[-1], default))

    def of(self, fields: Fields) -> float | None:
        return time_of(fields, *self) if self.name in fields else None


class Times(NamedTuple):
    """The keys that place a segment in its recording."""

    offset: TimeKey
    duration: TimeKey
    end: TimeKey | None = None
    unit: TimeUnit | None = None  # as `data.columns` states it
    is_named: bool = False  # by `data.columns`, so that an object's own times are not read

    @property
    def keys(self) -> list[str]:
        return [key.name for key in (self.offset, self.duration, self.end) if key]

    def keys_of_audio(self, name: str) -> list[str]:
        """Return the keys that are read of a value that names audio."""
        return [name, *(f"{name}.{key}" for key in (PATH_KEYS if self.is_named else OBJECT_KEYS))]

    def clips(self, value: Any, name: str) -> list[Segment]:
        return segments_of(value, name, self.unit, timed=not self.is_named)

    def apply(self, clips: list[Segment], fields: Fields) -> list[Segment]:
        """Apply a record's times to its clip, unless that has its own."""
        if self.offset.name not in fields and self.duration.name not in fields and not self.end:
            return clips
        if len(clips) == 1 and clips[0].offset is None:
            return [self.segment(clips[0].origin, fields)]
        if self.offset.of(fields) is not None and (len(clips) != 1 or self.offset.of(fields) != clips[0].offset):
            raise BadRowError(f"`{self.offset.name}` needs one clip that has no times of its own")
        if len(clips) == 1 and clips[0].duration is None:
            return [clips[0]._replace(duration=self.duration.of(fields))]
        return clips

    def segment(self, origin: AudioSource, fields: Fields) -> Segment:
        offset = self.offset.of(fields)
        if self.end and (end := self.end.of(fields)) is not None:
            if offset and type(offset) is not type(end):
                raise BadRowError(f"`{self.offset.name}` and `{self.end.name}` must both be in samples, or neither")
            return Segment(origin, offset or 0.0, type(end)(end - (offset or 0)))
        if offset is not None:
            return Segment(origin, offset, self.duration.of(fields))
        with suppress(BadRowError):  # it is only compared with the file
            return Segment(origin, None, self.duration.of(fields))
        return Segment(origin)


def segments_of(value: Any, name: str, unit: TimeUnit | None = None, *, timed: bool = True) -> list[Segment]:
    """Return the segments that the value of the key `name` gives. An empty value gives none.

    With `timed`, an object's own times are read, in `unit` if that is given.
    """
    if type(value) is str and value[-1:].isalpha() and value.isascii():  # the usual case, a plain path
        return [Segment(AudioSource(value))]
    if value is ...:
        raise BadRowError(f"`{name}` is given twice")
    if (value := unpacked(value)) in (None, "") or value != value:
        return []
    return [segment_of(item, name, unit, timed=timed) for item in (value if isinstance(value, list) else [value])]


def segment_of(value: Any, name: str, unit: TimeUnit | None = None, *, timed: bool = True) -> Segment:
    if isinstance(value, dict):
        inner = next((value[key] for key in PATH_KEYS if value.get(key)), None)
        if inner is None:
            raise BadRowError(f"`{name}` has no `path`; samples inside the row are not supported")
        segment = segment_of(inner, name, unit, timed=timed)
        return with_times(segment, value, unit) if timed else segment
    path = required_text({name: value}, name)
    if not (path[-1].isdigit() and (sliced := _SLICE.fullmatch(path))):
        return Segment(AudioSource(path))
    if sliced[2].lower() == "zip":
        raise BadRowError("audio inside a ZIP file is not supported; list the files that it was made from")
    return Segment(AudioSource(sliced[1]), Samples(sliced[3]), Samples(sliced[4]))


def with_times(segment: Segment, fields: Fields, unit: TimeUnit | None = None) -> Segment:
    """Apply the times that an object has beside its path, unless the path has its own."""
    if segment.offset is not None:
        return segment
    start, end = _one_of(_STARTS, fields) or _STARTS[0], _one_of(_ENDS, fields)
    counts_samples = not unit and start == "start" and _is_speechbrains(fields, end)
    span_unit = "samples" if counts_samples else unit
    keys = TimeKey.of_name(start, span_unit), TimeKey.of_name("duration", unit)
    found = Times(*keys, TimeKey.of_name(end, span_unit) if end else None).segment(segment.origin, fields)
    # In SpeechBrain, a stop at the start means the file's end.
    return found._replace(duration=found.duration or None) if counts_samples else found


def _one_of(names: tuple[str, ...], fields: Fields) -> str | None:
    given = [name for name in names if fields.get(name) is not None]
    if len(given) > 1:
        raise BadRowError(f"its audio has both `{given[0]}` and `{given[1]}`; name the times in `data.columns`")
    return next(iter(given), None)


def _is_speechbrains(fields: Fields, end: str | None) -> bool:
    """Whether an object has SpeechBrain's keys, and times that are too large to be seconds."""
    if "file" not in fields or end not in (None, "stop") or "duration" in fields:
        return False
    start, stop = (time_of(fields, name) or 0 for name in ("start", "stop"))
    return stop == start or (stop - start if end else start) > 500
