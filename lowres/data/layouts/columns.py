"""The layout of flat records, which have a column for the audio, the response and so on."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from lowres.data.fields import Fields, nested_value, required_text, response_of, text_of, unpacked, value_of
from lowres.data.layouts.base import Layout
from lowres.data.layouts.segments import Times
from lowres.data.layouts.turns import REFUSED_KEYS, Turn, around_clip, content_of, conversation, require_supported
from lowres.data.rows import BadRowError, Exchange, Reading, Row, Segment
from lowres.errors import did_you_mean

_VOTES = ("up_votes", "down_votes")
PLURALS = ("captions", "responses")
_SPLIT_TEXTS = ("words", "wrd")  # a list in these is the words of one text


@dataclass(frozen=True)
class ColumnLayout(Layout):
    name: str
    audio: str
    responses: tuple[str, ...]
    prompt_keys: tuple[str, ...]
    span: Times
    system: str | None
    chats: bool  # see `Tool`
    default_prompt: str
    reading: Reading
    unexpected: frozenset[str]  # keys that change a row's meaning, and that the first rows lack
    remarks: tuple[str, ...]

    @property
    def keys(self) -> Collection[str]:
        own = ["input"] * (self.name == "ltu") + ["history", *REFUSED_KEYS] * self.chats
        return {*self.span.keys_of_audio(self.audio), *self._columns, *own}

    @property
    def texts(self) -> Collection[str]:
        return *self.responses, *self.prompt_keys

    @property
    def times(self) -> Collection[str]:
        return self.span.keys

    @property
    def prompts(self) -> Collection[str]:
        return self.prompt_keys

    def notes(self, names: Collection[str]) -> Iterable[str]:
        return self.remarks

    def row(self, fields: Fields) -> Row:
        if not self._nested:
            return self._flat_row(fields)
        found = {path: value for path in self._nested if (value := nested_value(fields, path)) is not None}
        lists = {path: value for path, value in found.items() if isinstance(value, list)}
        if lists.keys() <= {self.audio, *self.responses}:
            return self._flat_row(fields | found)
        # Each item of a list has its own times or prompt, and so is a row.
        if len({len(value) for value in lists.values()}) > 1:
            raise BadRowError(f"{' and '.join(f'`{path}`' for path in lists)} are lists of different lengths")
        items = (dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True))
        rows = [self._flat_row(fields | found | item) for item in items]
        return _in_parts([part for row in rows for part in row.parts or (row,)], "item")

    def _flat_row(self, fields: Fields) -> Row:
        if not (clips := self.span.clips(fields.get(self.audio), self.audio)) and not self.chats:
            required_text(fields, self.audio)
        clips = self.span.apply(clips, fields)
        try:
            responses = self._responses(fields)
        except BadRowError as error:
            raise (error.about(clips[0]) if len(clips) == 1 else error) from None
        self._require_expected_keys(fields)
        prompt = self._prompt(fields)
        if len(responses) == 1:
            return self._row(fields, clips, prompt, responses[0])
        return _in_parts([self._row(fields, clips, prompt, response) for response in responses], "response")

    @cached_property
    def _columns(self) -> list[str]:
        return [self.audio, *self.responses, *self.prompt_keys, *self.span.keys, *filter(None, [self.system])]

    @cached_property
    def _nested(self) -> list[str]:
        return [name for name in self._columns if "." in name]

    @cached_property
    def _default_asked(self) -> tuple[str, str]:
        return around_clip(self.default_prompt)

    def _responses(self, fields: Fields) -> list[str]:
        """Return the responses in all the response columns. Among several, an empty one is no response."""
        first, keeps_empty = self.responses[0], self.reading.keeps_empty
        if self.reading.unanswered:
            return [""]
        is_several = (type(fields.get(first)) is list and first not in _SPLIT_TEXTS) or first in PLURALS
        if len(self.responses) == 1 and not is_several:
            return [response_of(fields, first, keeps_empty=keeps_empty)]
        texts = []
        for name in self.responses:
            value = unpacked(fields.get(name)) if name in PLURALS else fields.get(name)
            texts += [text_of({name: item}, name) for item in (value if isinstance(value, list) else [value])]
        given = [text for text in texts if text and text.strip()]
        return given or [
            response_of(fields | {first: ""} if first in fields else fields, first, keeps_empty=keeps_empty)
        ]

    def _prompt(self, fields: Fields) -> str | None:
        if len(self.prompt_keys) == 1:
            return text_of(fields, self.prompt_keys[0])
        texts = [text for name in self.prompt_keys if (text := text_of(fields, name)) is not None]
        return "\n".join(filter(None, texts)) if texts else None

    def _row(self, fields: Fields, clips: list[Segment], prompt: str | None, response: str) -> Row:
        system = (text_of(fields, self.system) or None) if self.system else None
        spoken = text_of(fields, "input") or "" if self.name == "ltu" else ""
        if len(clips) == 1 and not self.chats and (prompt is None or "<" not in prompt or self.reading.transcripts):
            asked = self._default_asked if prompt is None else ("", prompt)
            return Row((clips[0],), (Exchange(asked, response),), system, spoken)
        turns = [*self._history(fields), Turn("user", content_of(self.default_prompt if prompt is None else prompt))]
        row = conversation([*turns, Turn("assistant", [response])], clips, system, self.default_prompt, self.reading)
        return row._replace(input=spoken)

    def _history(self, fields: Fields) -> Iterable[Turn]:
        if not self.chats:
            return
        require_supported(fields)
        history = unpacked(value_of(fields, "history")) or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRowError("`history` must be a list of pairs, each a question and its answer")
        for question, answer in ((text_of({"history": it}, "history") or "" for it in pair) for pair in history):
            yield from (Turn("user", content_of(question)), Turn("assistant", [answer]))

    def _require_expected_keys(self, fields: Fields) -> None:
        """Reject a row that would silently train on the default prompt, or on shifted cells."""
        prompt = self.prompt_keys[0]
        for name in () if prompt in fields else fields:
            similar = name[:1] == prompt[0] and abs(len(name) - len(prompt)) <= 1
            if similar and did_you_mean(name, [prompt]):
                raise BadRowError(f"no `{prompt}`, but `{name}`; did you mean `{prompt}`?")
        if not self.unexpected.isdisjoint(fields) and (late := self.unexpected.intersection(fields) - set(self.tree)):
            raise BadRowError(f"it has `{min(late)}`, but the first rows do not; put such rows in a separate file")
        if self.name == "commonvoice" and not all((text_of(fields, name) or "0").isdigit() for name in _VOTES):
            raise BadRowError("its votes are not numbers, so its cells have shifted; look for a missing tab")


def _in_parts(rows: list[Row], noun: str) -> Row:
    if not rows:
        raise BadRowError(f"it has no {noun}")
    return Row((), (), parts=tuple(row._replace(name=f"only its {noun} {at}") for at, row in enumerate(rows, 1)))
