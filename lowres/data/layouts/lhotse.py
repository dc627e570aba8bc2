"""The layout of Lhotse's cuts."""

from dataclasses import dataclass
from typing import Any

from lowres.data.fields import Fields, objects_of, required_text, seconds_of, text_of, value_of
from lowres.data.rows import AudioSource, BadRowError, Exchange, Row, Segment

# How far a supervision may extend beyond its cut, because of rounding.
_TOLERANCE_SECONDS = 0.05


@dataclass(frozen=True)
class CutLayout:
    prompt: str
    name = "lhotse"
    keys = ("type", "tracks", "start", "duration", "channel", "supervisions", "recording")

    def row(self, fields: Fields) -> Row:
        kind = text_of(fields, "type") or ("MixedCut" if "tracks" in fields else "Cut")
        if kind not in ("Cut", "MonoCut", "MultiCut"):
            raise BadRowError(f"a {kind} is not supported; write its audio out with Lhotse's `save_audios`")
        recording = value_of(fields, "recording")
        if not isinstance(recording, dict):
            raise BadRowError("a cut with no `recording` is not supported: the audio is needed, not only features")
        duration = seconds_of(fields, "duration")
        origin, channel = _source(recording, _channels(fields) or ["0"])
        segment = Segment(origin, seconds_of(fields, "start") or 0.0, duration, channel, _speed(recording))
        return Row((segment,), (Exchange(("", self.prompt), _transcript(fields, duration)),))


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
            speed *= seconds_of(settings, "factor") or 0
        elif name != "Resample":
            raise BadRowError(f"the `{name}` transform is not supported; apply it with Lhotse's `save_audios`")
    if not 0.1 <= speed <= 10:
        raise BadRowError(f"a speed of {speed:g} is not supported")
    return speed


def _channels(fields: Fields) -> list[Any]:
    channel = value_of(fields, "channel")
    return channel if isinstance(channel, list) else [channel] * (channel is not None)


def _transcript(fields: Fields, duration: float | None) -> str:
    spoken = []
    for supervision in objects_of(fields, "supervisions"):
        channels = _channels(supervision)
        if channels and _channels(fields) and not any(channel in _channels(fields) for channel in channels):
            continue  # it is on a channel that the cut does not use
        start = seconds_of(supervision, "start") or 0.0
        end = start + (seconds_of(supervision, "duration") or 0.0)
        if start < -_TOLERANCE_SECONDS or (duration and end > duration + _TOLERANCE_SECONDS):
            raise BadRowError("a supervision reaches outside the cut, so some of its text is not in the audio")
        spoken.append((start, required_text(supervision, "text")))
    if not spoken:
        raise BadRowError("the cut has no supervision, and so no text")
    return " ".join(text for _, text in sorted(spoken, key=lambda item: item[0]))
