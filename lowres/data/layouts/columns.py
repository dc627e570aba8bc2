"""The layout of flat records with one clip and one answer. Tools differ only in their names for the columns."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from lowres.config.stage import Columns, Source
from lowres.data.fields import Fields, normalize_name, required_text, response_of, seconds_of, text_of, value_of
from lowres.data.layouts.base import Layout
from lowres.data.rows import AudioSource, BadRowError, Exchange, Reading, Row, Segment
from lowres.errors import LowresError, did_you_mean, suggest


class _Names(NamedTuple):
    audio: tuple[str, ...]
    response: tuple[str, ...]
    prompt: tuple[str, ...]


_RESPONSES = ("response", "text", "transcription", "transcript", "sentence", "caption", "answer", "output", "target")
_PROMPTS = ("prompt", "instruction", "question")
_AUDIO = ("audio", "audio_path", "audio_file", "wav", "wav_path", "wav_filename", "file", "file_path", "filepath")
# Each tool's column names. A file uses the first tool whose audio and response columns it has.
_TOOLS = {
    "native": _Names(("audio",), ("response",), ("prompt",)),
    "ltu": _Names(("audio_id",), ("output",), ("instruction",)),
    "slam-llm": _Names(("source",), ("target",), ("prompt",)),
    "nemo": _Names(("audio_filepath",), ("text", "answer"), (*_PROMPTS, "context")),
    "audiofolder": _Names(("file_name",), _RESPONSES, _PROMPTS),
    "table": _Names((*_AUDIO, "filename"), _RESPONSES, _PROMPTS),
    "commonvoice": _Names(("path",), ("sentence",), _PROMPTS),
    "paths": _Names(("path",), _RESPONSES, _PROMPTS),
}
AUDIO_NAMES = {name for names in _TOOLS.values() for name in names.audio}
RESPONSE_NAMES = set(_RESPONSES)
# These columns affect what a row means, so they must not be ignored silently.
_TIMES = {f"{edge}{unit}" for edge in ("start", "begin", "end", "stop") for unit in ("", "_time", "_s", "_sec", "_ms")}
_SIGNIFICANT_KEYS = {*_PROMPTS, *_TIMES, "input"}


@dataclass(frozen=True)
class ColumnLayout(Layout):
    name: str
    audio: str
    response: str
    prompt: str
    offset: str
    duration: str
    end: str | None
    default_prompt: str
    keeps_empty: bool
    unanswered: bool
    unexpected: frozenset[str]  # significant keys that the first rows lack, so that no note warns of them

    @property
    def keys(self) -> Collection[str]:
        return {
            self.audio,
            self.response,
            self.prompt,
            self.offset,
            self.duration,
            self.end or "",
            "input" * (self.name == "ltu"),
        }

    @property
    def texts(self) -> Collection[str]:
        return self.response, self.prompt

    @property
    def prompts(self) -> Collection[str]:
        return (self.prompt,)

    def row(self, fields: Fields) -> Row:
        inner = value_of(fields, self.audio)
        if isinstance(inner, dict) and not inner.get("path"):
            raise BadRowError(f"`{self.audio}` has no `path`; samples inside the row are not supported")
        audio = required_text(inner, "path") if isinstance(inner, dict) else required_text(fields, self.audio)
        segment = self._segment(AudioSource(audio), fields)
        try:
            response = "" if self.unanswered else response_of(fields, self.response, keeps_empty=self.keeps_empty)
        except BadRowError as error:
            raise error.about(segment) from None
        prompt = text_of(fields, self.prompt)
        if self.prompt not in fields:
            self._refuse_misspelt_prompt(fields)
        if not self.unexpected.isdisjoint(fields) and (
            late := sorted(self.unexpected.intersection(fields) - set(self.keys))
        ):
            raise BadRowError(f"it has `{late[0]}`, but the first rows do not; put such rows in a separate file")
        votes = (text_of(fields, name) or "0" for name in ("up_votes", "down_votes"))
        if self.name == "commonvoice" and not all(count.isdigit() for count in votes):
            raise BadRowError("its votes are not numbers, so its cells have shifted; look for a missing tab")
        exchange = Exchange(("", self.default_prompt if prompt is None else prompt), response)
        spoken = text_of(fields, "input") if self.name == "ltu" else None
        return Row((segment,), (exchange,), None, spoken or "")

    def notes(self, names: Collection[str]) -> Iterator[str]:
        if unread := [f"`{name}`" for name in names if name in _SIGNIFICANT_KEYS and name not in self.keys]:
            yield f"{' and '.join(unread)} will not be read, unless named in `data.columns`"

    def _segment(self, origin: AudioSource, fields: Fields) -> Segment:
        offset = seconds_of(fields, self.offset) if self.offset in fields else None
        if self.end and (end := seconds_of(fields, self.end)) is not None:
            return Segment(origin, offset or 0.0, end - (offset or 0.0))
        if offset is not None:
            return Segment(origin, offset, seconds_of(fields, self.duration))
        if self.duration in fields:
            with suppress(BadRowError):  # it is only compared with the file
                return Segment(origin, None, seconds_of(fields, self.duration))
        return Segment(origin)

    def _refuse_misspelt_prompt(self, fields: Fields) -> None:
        """Reject a key that looks like a typo of the prompt's key.

        Other unknown keys are allowed, but ignoring this one would silently train on the default prompt.
        """
        for name in fields:
            similar = name[:1] == self.prompt[0] and abs(len(name) - len(self.prompt)) <= 1
            if similar and did_you_mean(name, [self.prompt]):
                raise BadRowError(f"no `{self.prompt}`, but `{name}`; did you mean `{self.prompt}`?")


def stated_columns(names: Collection[str], columns: Columns | None, roles: Iterable[str]) -> dict[str, str]:
    """Return the columns that `data.columns` gives for these roles. Each must be among the file's `names`."""
    stated = {role: normalize_name(name) for role in roles if (name := getattr(columns, role, None))}
    for role, name in stated.items():
        if name not in names:
            raise LowresError(
                f"`data.columns.{role}` is `{name}`, and there is no such column", fix=suggest(name, names)
            )
    return stated


def column_layout(names: Collection[str], source: Source, reading: Reading) -> ColumnLayout:
    """Choose the layout for a file that has the columns `names`."""
    roles = [role for role in Columns.model_fields if not (role == "response" and reading.unanswered)]
    stated = stated_columns(names, source.columns, roles)

    def found(tool: str, role: str) -> list[str]:
        return [stated[role]] if role in stated else [name for name in getattr(_TOOLS[tool], role) if name in names]

    tools = [source.format] if source.format in _TOOLS else list(_TOOLS)
    if len(tools) > 1 and stated.keys() & {"audio", "response"}:  # the user's own names do not identify the tool
        tools = [
            tool for tool in _TOOLS if tool != "native" and set(found(tool, "audio")) & set(_TOOLS[tool].audio)
        ] + ["table"]
    tool = next((tool for tool in tools if tool and found(tool, "audio") and found(tool, "response")), None)
    needed = ("audio",) if reading.unanswered else ("audio", "response")
    if tool is None and reading.unanswered:  # a table has the native names, and more
        tool = next((it for it in sorted(tools, key=lambda it: it == "native") if it and found(it, "audio")), None)
    if tool is None:
        missing = [role for role in needed if not any(found(tool, role) for tool in tools if tool)]
        example = ", ".join(f"{role}: NAME" for role in missing or ("audio", "response"))
        raise LowresError(
            f"cannot find the {' or the '.join(missing or ('audio', 'response'))} among its columns: "
            f"{', '.join(list(names)[:20])[:300]}",
            fix=f"give the file a header line if it has none, and name the columns with `data.columns: {{{example}}}`",
        )
    for role in (*needed[1:], "prompt"):
        if len(matches := found(tool, role)) > 1:
            raise LowresError(
                f"{' or '.join(f'`{name}`' for name in matches)} could each be the {role}",
                fix=f"choose one, as in `data.columns: {{{role}: {matches[0]}}}`",
            )
    return ColumnLayout(
        name=tool,
        audio=found(tool, "audio")[0],
        response=(found(tool, "response") or _TOOLS[tool].response)[0],
        prompt=(found(tool, "prompt") or _TOOLS[tool].prompt)[0],
        offset=stated.get("offset", "offset"),
        duration=stated.get("duration", "duration"),
        end=stated.get("end"),
        default_prompt=source.prompt or "",
        keeps_empty=reading.keeps_empty,
        unanswered=reading.unanswered,
        unexpected=frozenset(() if tool == "native" else _SIGNIFICANT_KEYS - set(names)),
    )
