"""The types that represent a manifest's row, in any format."""

from typing import NamedTuple


class BadRowError(ValueError):
    """A row is unusable. The message gives the reason."""

    segment: "Segment | None" = None  # the row's audio, if that much could be read

    def about(self, segment: "Segment") -> "BadRowError":
        self.segment = segment
        return self


class AudioSource(NamedTuple):
    """A recording's path or shell command, as written in the manifest."""

    text: str
    is_command: bool = False


class Samples(int):
    """A time in samples, at the recording's own rate. Any other time is in seconds."""


class Segment(NamedTuple):
    origin: AudioSource
    offset: float | None = None  # None means the whole recording, regardless of `duration`
    duration: float | None = None
    channel: int | None = None  # None mixes all channels down to mono
    speed: float = 1.0


class Exchange(NamedTuple):
    """One user's turn, and the assistant's response to it."""

    asked: tuple[str, ...]  # the user's text before, between and after this turn's clips
    response: str


class Row(NamedTuple):
    segments: tuple[Segment, ...]
    exchanges: tuple[Exchange, ...]
    system: str | None = None
    input: str = ""  # in LTU's format: the words that are spoken in the clip
    untrained: tuple[int, ...] = ()  # the exchanges whose responses are only context; never the last one
    stray_mark: str | None = None  # text in a prompt that looks like an audio mark, and is kept as text
    parts: tuple["Row", ...] = ()  # the rows that stand for this one: its several responses, or its timed segments
    name: str = ""  # for messages, if the row's number is not enough to find it
    # These are only read if `Reading` asks for them:
    language: str | None = None
    task: str | None = None
    columns: str | None = None  # the record's own fields, as JSON
    speaker: str | None = None
    is_cut: bool = False  # a clip was cut to `data.max_seconds`; set just before the row is tokenized


class Reading(NamedTuple):
    """What a stage reads of a row, beside its audio and its text."""

    keeps_empty: bool = False  # an empty response is usable
    transcripts: bool = False  # a row has `labels` in place of a prompt
    labels: tuple[str, ...] = ("language", "task")  # fields of `Row`
    # A row that has timed segments is split into them, and a skipped row leaves its clip, as an example without text.
    times: bool = False
    columns: bool = False  # a row keeps all its record's fields
    unanswered: bool = False  # a row needs no response, since the model is to give one

    @property
    def speakers(self) -> bool:
        return "speaker" in self.labels
