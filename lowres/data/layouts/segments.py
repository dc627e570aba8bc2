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


class TimeKey(NamedTuple):
    name: str
    unit: TimeUnit = "seconds"

    def of(self, fields: Fields) -> float | None:
        return time_of(fields, *self) if self.name in fields else None


class Times(NamedTuple):
    """The keys that place a segment in its recording."""

    offset: TimeKey = TimeKey("offset")
    duration: TimeKey = TimeKey("duration")
    end: TimeKey | None = None

    @property
    def keys(self) -> list[str]:
        return [key.name for key in self if key]

    def apply(self, clips: list[Segment], fields: Fields) -> list[Segment]:
        """Apply a record's times to its clip, unless that has its own."""
        if self.offset.name not in fields and self.duration.name not in fields and not self.end:
            return clips
        if len(clips) == 1 and clips[0].offset is None:
            return [self.segment(clips[0].origin, fields)]
        if self.offset.of(fields) is not None and (len(clips) != 1 or self.offset.of(fields) != clips[0].offset):
            raise BadRowError(f"`{self.offset.name}` needs one clip that has no times of its own")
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


def _span(start: str, end: str, unit: TimeUnit = "seconds") -> Times:
    return Times(TimeKey(start, unit), end=TimeKey(end, unit))


# The times that an object may have beside its path. The set of which it has most is used.
_SPEECHBRAIN_TIMES = _span("start", "stop", "samples")
_INNER_TIMES = (
    _span("offset", "end"),
    _span("start", "end"),
    _span("start", "stop"),
    _span("start_time", "end_time"),
    _span("begin_time", "end_time"),
    _span("start_ms", "end_ms", "milliseconds"),
    _span("start_sample", "end_sample", "samples"),
)
OBJECT_KEYS = frozenset({*PATH_KEYS, *(key for times in _INNER_TIMES for key in times.keys)})


def keys_of_audio(name: str) -> list[str]:
    """Return the keys that are read of a value that names audio."""
    return [name, *(f"{name}.{key}" for key in OBJECT_KEYS)]


def segments_of(value: Any, name: str) -> list[Segment]:
    """Return the segments that the value of the key `name` gives. An empty value gives none."""
    if type(value) is str and value[-1:].isalpha() and value.isascii():  # the usual case, a plain path
        return [Segment(AudioSource(value))]
    if value is ...:
        raise BadRowError(f"`{name}` is given twice")
    if (value := unpacked(value)) in (None, "") or value != value:
        return []
    return [segment_of(item, name) for item in (value if isinstance(value, list) else [value])]


def segment_of(value: Any, name: str) -> Segment:
    if isinstance(value, dict):
        inner = next((value[key] for key in PATH_KEYS if value.get(key)), None)
        if inner is None:
            raise BadRowError(f"`{name}` has no `path`; samples inside the row are not supported")
        return with_times(segment_of(inner, name), value)
    path = required_text({name: value}, name)
    if not (path[-1].isdigit() and (sliced := _SLICE.fullmatch(path))):
        return Segment(AudioSource(path))
    if sliced[2].lower() == "zip":
        raise BadRowError("audio inside a ZIP file is not supported; list the files that it was made from")
    return Segment(AudioSource(sliced[1]), Samples(sliced[3]), Samples(sliced[4]))


def with_times(segment: Segment, fields: Fields) -> Segment:
    """Apply the times that an object has beside its path, unless the path has its own."""
    if segment.offset is not None:
        return segment
    if "file" in fields and "end" not in fields and fields.get("start") is not None:
        found = _SPEECHBRAIN_TIMES.segment(segment.origin, fields)
        return found._replace(duration=found.duration or None)  # there, a stop at the start means the file's end
    times = max(_INNER_TIMES, key=lambda it: sum(fields.get(key) is not None for key in it.keys))
    return times.segment(segment.origin, fields)
