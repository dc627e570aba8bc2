"""Choose a file's layout, from its first records and from `data.format` and `data.columns`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from lowres.config.stage import Source
from lowres.data.audio_folders import has_audio_suffix
from lowres.data.fields import unpacked
from lowres.data.layouts.base import Layout
from lowres.data.layouts.columns import PLURALS, ColumnLayout
from lowres.data.layouts.lhotse import CutLayout
from lowres.data.layouts.messages import LISTS, MessageLayout
from lowres.data.layouts.sample import Sample, stated_columns
from lowres.data.layouts.segments import Times
from lowres.data.layouts.time_columns import time_columns
from lowres.data.layouts.tools import AUDIO_NAMES, PROMPTS, RESPONSE_NAMES, TABLE, TOOLS, Tool
from lowres.data.layouts.transcripts import TranscriptLayout
from lowres.data.layouts.turns import has_path
from lowres.data.rows import Reading
from lowres.errors import LowresError, suggest

_TIMES = {f"{edge}{unit}" for edge in ("start", "begin", "end", "stop") for unit in ("", "_time", "_s", "_sec", "_ms")}
_SIGNIFICANT_KEYS = {*PROMPTS, *_TIMES, "input"}
_NUMBERED_CAPTION = re.compile(r"caption_?\d+")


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
        return TranscriptLayout(inner.name, inner, tuple((it, self._named(it, it)) for it in self.reading.labels))

    def _inner(self) -> Layout:
        names, source, prompt = set(self.sample.names), self.source, self.source.prompt or ""
        may_detect = source.format in (None, "parquet", "csv", "tsv", "ms-swift") and not {"audio", "response"} <= names
        names_response = bool(source.columns and source.columns.response)
        is_cuts = not names.isdisjoint(("supervisions", "tracks")) and not (names_response and self._has_audio_column())
        if source.format == "lhotse" or (may_detect and is_cuts):
            # `data.columns` may be meant for the stage's other files.
            own = {role: [it for it in keys if self.sample.values(it)] for role, keys in self.stated.items()}
            return CutLayout(own.get("prompt"), next(iter(own.get("response", ())), None), prompt, self.reading)
        if source.format == "messages" or (may_detect and not names_response and self._has_turns()):
            audio, system = (self.stated.get(role, [None])[0] for role in ("audio", "system"))
            return MessageLayout(
                audio, system or "system", time_columns(self.sample, source, TABLE), prompt, self.reading
            )
        return self._columns()

    def _has_audio_column(self) -> bool:
        return "audio" in self.stated or not AUDIO_NAMES.isdisjoint(self.sample.names)

    def _has_turns(self) -> bool:
        names = LISTS if RESPONSE_NAMES.isdisjoint(self.sample.names) else LISTS[:-1]
        return any(isinstance(unpacked(value), list) for name in names for value in self.sample.values(name))

    def _columns(self) -> ColumnLayout:
        for role in self.stated:
            self._require_present(role)
        tool = self._tool()
        responses, prompts = self._chosen(tool, "response"), self._chosen(tool, "prompt")
        prompts += [tool.more_prompt] if tool.more_prompt and "prompt" not in self.stated else []
        times = time_columns(self.sample, self.source, tool)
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
            remarks=tuple(self._remarks(tool, responses, times)),
        )

    def _remarks(self, tool: Tool, responses: list[str], times: Times) -> Iterator[str]:
        values = [] if self.reading.unanswered else self.sample.values(responses[0])
        spelt_lists = any(isinstance(it, str) and isinstance(unpacked(it), list) for it in values)
        if (
            len(responses) > 1
            or any(isinstance(it, list) for it in values)
            or (spelt_lists and responses[0] in PLURALS)
        ):
            yield f"each text in {', '.join(f'`{name}`' for name in responses)} is an example of its own"
        elif spelt_lists and self.sample.is_table:
            yield f"the lists in `{responses[0]}` are text; for an example for each item, name that column `responses`"
        if times.offset.unit != "seconds" and not times.unit:
            yield f"`{times.offset.name}` is read in {times.offset.unit}; `data.columns.time_unit` can change that"
        names = set(self.sample.names)
        if tool is TABLE and {"audio", "instruction", "output"} <= names and names & {"input", "system", "history"}:
            yield "`data.format: alpaca` would also read its `input`, `system` and `history`"

    def _possible_tools(self) -> list[Tool]:
        names = set(self.sample.names)
        fitting = [tool for tool in TOOLS if names.issuperset(tool.needs) and names.isdisjoint(tool.lacks)]
        if stated := [tool for tool in (*fitting, *TOOLS) if tool.name == self.source.format]:
            return stated
        if self.stated.keys().isdisjoint(("audio", "response")):
            return fitting
        # The user's own names do not identify a tool, so only one whose name for the audio is used can be meant.
        known = [it for it in fitting if it.name != "native" and set(self._found(it, "audio")) & set(it.audio)]
        return [*known, *(it for it in fitting if it.name == "table" or (it.chats and "audio" not in self.stated))]

    def _tool(self) -> Tool:
        tools = self._possible_tools()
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
        names_are_values = any(map(has_audio_suffix, self.sample.names))
        if self.sample.is_table and (names_are_values or len(roles) == 2):
            header = "add a header line that names each column, with `audio` and `response` among the names"
            fix = header if names_are_values else f"if those are the cells of a row, {header}; if not, {fix}"
        elif names_are_values:
            fix = "write a JSON object for each row, with `audio` and `response`"
        elif len(self.sample.records) == 1 and RESPONSE_NAMES.isdisjoint(self.sample.names):
            problem, fix = self._rows_inside() or (problem, fix)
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
