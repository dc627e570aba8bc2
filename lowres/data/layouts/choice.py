"""Choose a file's layout, from its first records and from `data.format` and `data.columns`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from lowres.config.schema import as_list
from lowres.config.stage import Columns, Source, TimeUnit
from lowres.data.audio_folders import has_audio_suffix
from lowres.data.fields import Fields, key_paths, nested_value, normalize_name, unpacked
from lowres.data.layouts.base import Layout
from lowres.data.layouts.columns import ColumnLayout
from lowres.data.layouts.lhotse import CutLayout
from lowres.data.layouts.messages import LISTS, MessageLayout
from lowres.data.layouts.segments import TimeKey, Times
from lowres.data.layouts.tools import PROMPTS, RESPONSE_NAMES, TABLE, TOOLS, Tool
from lowres.data.layouts.transcripts import TranscriptLayout
from lowres.data.layouts.turns import has_path
from lowres.data.rows import Reading
from lowres.errors import LowresError, suggest

_TIMES = {f"{edge}{unit}" for edge in ("start", "begin", "end", "stop") for unit in ("", "_time", "_s", "_sec", "_ms")}
_SIGNIFICANT_KEYS = {*PROMPTS, *_TIMES, "input"}
_UNIT_IN_NAME: dict[str, TimeUnit] = {"ms": "milliseconds", "sample": "samples", "samples": "samples"}
_NUMBERED_CAPTION = re.compile(r"caption_?\d+")


@dataclass(frozen=True)
class Sample:
    """The keys of a file's records, and its first few records."""

    names: Sequence[str]
    records: Sequence[Fields]

    @classmethod
    def of(cls, records: Sequence[Fields]) -> "Sample":
        return cls(list(dict.fromkeys(name for fields in records for name in fields)), records)

    @cached_property
    def paths(self) -> list[str]:
        """The keys, nested ones included."""
        return list(dict.fromkeys([*self.names, *key_paths(list(self.records))]))

    def values(self, path: str) -> list[object]:
        return [value for fields in self.records if (value := nested_value(fields, path)) is not None]


def stated_columns(columns: Columns | None) -> dict[str, list[str]]:
    """Return the keys that `data.columns` names for each role, as they are spelt in a record."""
    given = columns.model_dump(exclude={"time_unit"}, exclude_none=True) if columns else {}
    return {role: [_as_path(name) for name in as_list(names)] for role, names in given.items()}


def _as_path(name: str) -> str:
    return re.sub(r"\[(\d+)\]", r".\1", normalize_name(name))


def choose_layout(sample: Sample, source: Source, reading: Reading) -> Layout:
    stated = stated_columns(source.columns)
    if reading.unanswered:
        stated.pop("response", None)
    return _Choice(sample, source, reading, stated).layout()


@dataclass(frozen=True)
class _Choice:
    sample: Sample
    source: Source
    reading: Reading
    stated: dict[str, list[str]]

    def layout(self) -> Layout:
        inner = self._inner()
        if not self.reading.transcripts:
            return inner
        return TranscriptLayout(inner.name, inner, *(self._named(role, role) for role in ("language", "task")))

    def _inner(self) -> Layout:
        names, source = self.sample.names, self.source
        explicit = (
            (source.columns and source.columns.response)
            or source.format not in (None, "parquet", "csv", "tsv", "ms-swift")
            or {"audio", "response"} <= set(names)
        )
        if source.format == "lhotse" or (not explicit and ("supervisions" in names or "tracks" in names)):
            return CutLayout(self.stated.get("prompt"), source.prompt or "", self.reading)
        if source.format == "messages" or (not explicit and self._has_turns()):
            audio, system = (self.stated.get(role, [None])[0] for role in ("audio", "system"))
            return MessageLayout(audio, system or "system", self._times(TABLE), source.prompt or "", self.reading)
        return self._columns()

    def _has_turns(self) -> bool:
        names = LISTS if RESPONSE_NAMES.isdisjoint(self.sample.names) else LISTS[:-1]
        return any(isinstance(unpacked(value), list) for name in names for value in self.sample.values(name))

    def _columns(self) -> ColumnLayout:
        for role in self.stated:
            self._require_present(role)
        tool = self._tool()
        responses, prompts = self._chosen(tool, "response"), self._chosen(tool, "prompt")
        prompts += [tool.more_prompt] if tool.more_prompt and "prompt" not in self.stated else []
        times, remarks = self._times(tool), []
        several = len(responses) > 1 or any(isinstance(it, list) for it in self.sample.values(responses[0]))
        if several and not self.reading.unanswered:
            remarks.append(f"each text in {', '.join(f'`{name}`' for name in responses)} is an example of its own")
        if times.offset.unit != "seconds" and not (self.source.columns and self.source.columns.time_unit):
            remarks.append(
                f"`{times.offset.name}` is read in {times.offset.unit}; `data.columns.time_unit` can change that"
            )
        return ColumnLayout(
            name=tool.name,
            audio=(self._found(tool, "audio") or tool.audio)[0],
            responses=tuple(responses),
            prompt_keys=tuple(prompts),
            span=times,
            system=self.stated["system"][0] if "system" in self.stated else "system" if tool.chats else None,
            chats=tool.chats,
            default_prompt=self.source.prompt or "",
            reading=self.reading,
            unexpected=frozenset(() if tool.name == "native" else _SIGNIFICANT_KEYS - set(self.sample.names)),
            remarks=tuple(remarks),
        )

    def _tool(self) -> Tool:
        names = set(self.sample.names)
        tools = [tool for tool in TOOLS if names.issuperset(tool.needs) and names.isdisjoint(tool.lacks)]
        if any(tool.name == self.source.format for tool in TOOLS):
            tools = [tool for tool in (*tools, *TOOLS) if tool.name == self.source.format]
        elif self.stated.keys() & {"audio", "response"}:  # the user's own names do not identify the tool
            known = [it for it in tools if it.name != "native" and set(self._found(it, "audio")) & set(it.audio)]
            tools = [*known, *(it for it in tools if it.name == "table" or (it.chats and "audio" not in self.stated))]
        with_audio = [tool for tool in tools if self._found(tool, "audio") or self._has_paths_in_text(tool)]
        if found := next((tool for tool in with_audio if self._found(tool, "response")), None):
            return found
        if with_audio and self.reading.unanswered:  # a table has the native names, and more
            return min(with_audio, key=lambda tool: tool.name == "native")
        has_response = self.reading.unanswered or any(self._found(tool, "response") for tool in tools)
        raise self._missing(["response"] if with_audio else ["audio", *["response"] * (not has_response)])

    def _missing(self, roles: list[str]) -> LowresError:
        problem = (
            f"cannot find the {' or the '.join(roles)} among its columns: {', '.join(self.sample.paths[:20]):.300}"
        )
        fix = f"name the {'column' if len(roles) == 1 else 'columns'} with "
        fix += f"`data.columns: {{{', '.join(f'{role}: NAME' for role in roles)}}}`"
        if any(has_audio_suffix(name) for name in self.sample.names):
            fix = "add a header line that names each column, with `audio` and `response` among the names"
        elif len(self.sample.records) == 1 and (inside := self._rows_inside()):
            problem, fix = inside
        return LowresError(problem, fix=fix)

    def _rows_inside(self) -> tuple[str, str] | None:
        """Return the problem and its fix if the file's only JSON object contains the rows, or points to them."""
        (fields,) = self.sample.records
        values = list(fields.values())
        if files := [str(it["file_name"]) for it in values if isinstance(it, dict) and "file_name" in it]:
            return "this is LLaMA-Factory's list of datasets", f"name one of its data files: {', '.join(files[:10])}"
        firsts = (value[0] for value in values if isinstance(value, list) and value)
        row = values[0] if values and all(isinstance(it, dict) for it in values) else next(firsts, None)
        if not isinstance(row, dict):
            return None
        problem = f"its rows seem to be inside one JSON object, with the audio among {', '.join(row):.300}"
        return problem, "name the audio's key with `data.columns: {audio: NAME}`"

    def _has_paths_in_text(self, tool: Tool) -> bool:
        return tool.chats and any(
            has_path(it) for name in self._found(tool, "prompt") for it in self.sample.values(name)
        )

    def _found(self, tool: Tool, role: str) -> list[str]:
        names = self.stated.get(role) or [name for name in getattr(tool, role) if name in self.sample.names]
        numbered = role == "response" and not names and "caption" in tool.response
        return list(filter(_NUMBERED_CAPTION.fullmatch, self.sample.names) if numbered else names)

    def _chosen(self, tool: Tool, role: str) -> list[str]:
        found = self._found(tool, role)
        rivals = [name for name in found if name in getattr(tool, role) and role not in self.stated]
        if len(rivals) > 1 and not (role == "response" and self.reading.unanswered):
            raise LowresError(
                f"{' or '.join(f'`{name}`' for name in rivals)} could each be the {role}",
                fix=f"choose one, as in `data.columns: {{{role}: {rivals[0]}}}`",
            )
        return found or [getattr(tool, role)[0]]

    def _named(self, role: str, default: str) -> str:
        self._require_present(role)
        return self.stated.get(role, [default])[0]

    def _require_present(self, role: str) -> None:
        for name in self.stated.get(role, ()):
            if name not in self.sample.paths and not self.sample.values(name):
                problem = f"`data.columns.{role}` is `{name}`, and there is no such column"
                raise LowresError(problem, fix=suggest(name, self.sample.paths[:100]))

    def _times(self, tool: Tool) -> Times:
        own = tool.span if tool.span and {"offset", "duration", "end"}.isdisjoint(self.stated) else ("offset", "")
        defaults = zip(("offset", "end", "duration"), (*own, "duration"), strict=True)
        start, end, duration = (self.stated.get(role, [name])[0] for role, name in defaults)
        given = self.source.columns and self.source.columns.time_unit
        of_span = self._unit_of_span(start, end, duration, tool) if end else "seconds"

        def key(name: str, default: TimeUnit) -> TimeKey:
            return TimeKey(name, given or _UNIT_IN_NAME.get(re.split("[._]", name)[-1], default))

        return Times(key(start, of_span), key(duration, "seconds"), key(end, of_span) if end else None)

    def _unit_of_span(self, start: str, end: str, duration: str, tool: Tool) -> TimeUnit:
        """Tell the unit of a segment's start and end by its duration, which is in seconds."""
        spans, ratios = [], []
        for fields in self.sample.records:
            first, last, length = (str(nested_value(fields, it)).replace(",", ".") for it in (start, end, duration))
            with suppress(ValueError, ZeroDivisionError):
                spans.append(span := float(last) - float(first))
                ratios.append(span / float(length))
        if ratios and 950 < median(ratios) < 1050:
            return "milliseconds"
        # SpeechBrain counts samples, but for a few recipes. Its `duration` may be that of the whole recording.
        in_samples = tool.name == "speechbrain" and (median(ratios) > 2 if ratios else median(spans or [0]) > 500)
        return "samples" if in_samples or (ratios and 4_000 < median(ratios) < 200_000) else "seconds"
