"""A row as its manifest gives it, whatever the format."""

from typing import NamedTuple


class BadRowError(ValueError):
    """Its text is the reason."""


class AudioSource(NamedTuple):
    """Where a recording comes from, as written."""

    text: str
    is_command: bool = False


class Segment(NamedTuple):
    origin: AudioSource
    offset: float | None = None  # in seconds; with None it is the whole recording, whatever `duration` says
    duration: float | None = None
    channel: int | None = None  # with None, they are mixed down
    speed: float = 1.0


class Exchange(NamedTuple):
    asked: tuple[str, ...]  # the user's text before, between and after this turn's clips
    response: str


class Row(NamedTuple):
    segments: tuple[Segment, ...]
    exchanges: tuple[Exchange, ...]
    system: str | None = None
    input: str = ""  # LTU's: the words that are spoken in the clip
