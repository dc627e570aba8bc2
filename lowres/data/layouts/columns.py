"""The layout of flat records, which have a column for the audio, the response and so on."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from lowres.data.fields import Fields, nested_value, required_text, response_of, text_of, unpacked, value_of
from lowres.data.layouts.base import Layout
from lowres.data.layouts.segments import Times, keys_of_audio, segments_of
from lowres.data.layouts.turns import Turn, around_clip, content_of, conversation, require_desirable
from lowres.data.rows import BadRowError, Exchange, Reading, Row, Segment
from lowres.errors import did_you_mean

_VOTES = ("up_votes", "down_votes")
_PLURALS = ("captions", "responses")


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
        own = ["input"] * (self.name == "ltu") + ["history", "kto_tag"] * self.chats
        return {*keys_of_audio(self.audio), *self._columns, *own}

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
        if self._nested:
            found = {path: value for path in self._nested if (value := nested_value(fields, path)) is not None}
            fields = fields | found
        if not (clips := segments_of(fields.get(self.audio), self.audio)) and not self.chats:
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
        rows = [self._row(fields, clips, prompt, response) for response in responses]
        return Row((), (), parts=tuple(row._replace(name=f"only its response {at}") for at, row in enumerate(rows, 1)))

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
        if len(self.responses) == 1 and type(fields.get(first)) is not list and first not in _PLURALS:
            return [response_of(fields, first, keeps_empty=keeps_empty)]
        texts = []
        for name in self.responses:
            value = unpacked(fields.get(name)) if name in _PLURALS else fields.get(name)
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
        require_desirable(fields)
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
