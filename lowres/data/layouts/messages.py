"""The layout of conversations, as in LLaMA-Factory, ms-swift, NeMo and transformers' chat templates."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from lowres.data.fields import Fields, nested_value, objects_of, required_text, text_of, value_of
from lowres.data.layouts.base import Layout
from lowres.data.layouts.segments import (
    OBJECT_KEYS,
    PATH_KEYS,
    Times,
    segment_of,
    segments_of,
    with_times,
)
from lowres.data.layouts.turns import (
    REFUSED_KEYS,
    Content,
    Mark,
    Turn,
    content_of,
    conversation,
    require_supported,
    with_clips,
)
from lowres.data.rows import BadRowError, Reading, Row

LISTS = ("messages", "conversations", "conversation")
_AUDIO_KEYS = ("audios", "audio", "audio_path", "audio_paths", "audio_file", "audio_filepath", "wav", "speech", "sound")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_PAIR_KEYS = (("human", "user"), ("assistant", "gpt", "bot"))
_AUDIO_TYPES = ("audio", "audio_url", "speech", "sound")
_MARK_OUTSIDE_A_PROMPT = re.compile(r"<audio>|<speech>|<\|startofspeech\|>")
_TYPE_KEYS = ("type", "message_type")
# Each of these is false or 0 on an answer that is only context.
_LOSS_KEYS = ("loss", "loss_scale", "weight", "train")
_SWITCHES = {"true": True, "1": True, "1.0": True, "none": True, "false": False, "0": False, "0.0": False}
_PART_KEYS = ("type", "text", "audio_url.url", *OBJECT_KEYS)
_TURN_KEYS = (
    "role", "from", "tool_calls", "function_call", *_TYPE_KEYS, *_LOSS_KEYS,
    *(key for keys in _PAIR_KEYS for key in keys),
    *(f"{name}.{key}" for name in ("content", "value") for key in _PART_KEYS),
)  # fmt: skip


@dataclass(frozen=True)
class MessageLayout(Layout):
    audio: str | None  # the keys that `data.columns` names
    system: str
    span: Times
    prompt: str  # for a user's turn that has a clip and no text
    reading: Reading
    name = "messages"
    prompts = LISTS

    @property
    def keys(self) -> Collection[str]:
        audio = (key for name in ([self.audio] if self.audio else _AUDIO_KEYS) for key in self.span.keys_of_audio(name))
        turns = (f"{name}.{key}" for name in LISTS for key in (*_TURN_KEYS, *OBJECT_KEYS, *_AUDIO_KEYS))
        return {*turns, *audio, *REFUSED_KEYS, *self.span.keys, self.system}

    @property
    def times(self) -> Collection[str]:
        return self.span.keys

    def unread(self, fields: Fields) -> list[str]:
        """Some keys are only read if no other has their place, or only in some kinds of turn."""
        lists, audio = ([key for key in keys if fields.get(key)] for keys in (LISTS, _AUDIO_KEYS))
        turns = fields[lists[0]] if lists and isinstance(fields[lists[0]], list) else ()
        inner = (f"{lists[0]}.{key}" for turn in turns if isinstance(turn, dict) for key in _unread_in_turn(turn))
        has_system_turn = any(isinstance(turn, dict) and _role(turn) == "system" for turn in turns)
        system = [self.system] if has_system_turn and fields.get(self.system) else []
        return [*super().unread(fields), *lists[1:], *(() if self.audio else audio[1:]), *system, *inner]

    def row(self, fields: Fields) -> Row:
        require_supported(fields)
        key = self.audio or next((key for key in _AUDIO_KEYS if fields.get(key)), "audios")
        clips = self.span.clips(nested_value(fields, key), key)
        messages = objects_of(fields, next((name for name in LISTS if fields.get(name)), LISTS[0]))
        system = text_of({self.system: nested_value(fields, self.system)}, self.system)
        row = conversation(_turns(messages), clips, system or None, self.prompt, self.reading)
        times = {name: value for name in self.span.keys if (value := nested_value(fields, name)) is not None}
        return row._replace(segments=tuple(self.span.apply(list(row.segments), times)))


def _turns(messages: list[Fields]) -> list[Turn]:
    turns: list[Turn] = []
    for message in messages:
        for turn in _turns_of(message):
            # A message that has a type is one part of a turn. NeMo puts a space between two texts.
            if _type(message) and turns and turns[-1].role == turn.role:
                if (before := turns.pop()).trained != turn.trained:
                    raise BadRowError("only a part of an answer is marked as not to be trained on")
                both_text = all(isinstance(it, str) and it for it in (before.content[-1], turn.content[0]))
                turn = turn._replace(content=[*before.content, " " * both_text, *turn.content])
            turns.append(turn)
    return turns


def _turns_of(message: Fields) -> Iterator[Turn]:
    if message.get("tool_calls") or message.get("function_call"):
        raise BadRowError("tool calls are not supported")
    trained = all(_SWITCHES.get(str(message.get(key)).lower(), True) for key in _LOSS_KEYS)
    pair = [next((key for key in keys if key in message), None) for keys in _PAIR_KEYS]
    if any(pair) and not _role(message):
        yield from (_turn(_ROLES.get(key, key), message, key, trained) for key in pair if key)
        return
    role = _role(message) or required_text(message, "from" if "from" in message else "role")
    yield _turn(role, message, "value" if "value" in message else "content", trained)


def _turn(role: str, message: Fields, name: str, trained: bool) -> Turn:
    def split(text: str | None) -> Content:
        if role != "user" and _MARK_OUTSIDE_A_PROMPT.search(text or ""):
            raise BadRowError(f"audio in the {role}'s turn is not supported")
        return content_of(text or "", in_conversation=True) if role == "user" else [text or ""]

    content: Content = []
    if (kind := _type(message)) in _AUDIO_TYPES:
        content = [with_times(segment_of(value_of(message, name), name), message)]
    elif kind in ("image", "video"):
        raise BadRowError(f"content of type `{kind}` is not supported")
    elif not isinstance(message.get(name), list):
        content = split(text_of(message, name))
    else:
        for part in objects_of(message, name):
            content += [*_clips_in(part), *split(text_of(part, "text"))]
    if role == "user" and (key := next((key for key in _AUDIO_KEYS if message.get(key)), None)):
        clips = segments_of(message[key], key)
        (content,) = with_clips([content], [with_times(clips[0], message)] if len(clips) == 1 else clips)
    return Turn(role, content or [""], trained)


def _clips_in(part: Fields) -> Content:
    if (kind := required_text(part, "type")) not in ("text", *_AUDIO_TYPES):
        raise BadRowError(f"content of type `{kind}` is not supported")
    return [segment_of(part, "audio")] if any(part.get(key) for key in PATH_KEYS) else [Mark()] * (kind != "text")


def _role(message: Fields) -> str:
    role = str(message.get("from") or message.get("role") or "").strip().lower()
    return _ROLES.get(role, role)


def _type(message: Fields) -> str:
    return str(message.get("type") or message.get("message_type") or "").lower()


def _unread_in_turn(message: Fields) -> Iterator[str]:
    is_user = _role(message) == "user"
    audio = next((key for key in _AUDIO_KEYS if is_user and message.get(key)), None)
    for key, value in message.items():
        if key in _LOSS_KEYS:
            is_read = (switch := _SWITCHES.get(str(value).lower())) is not None
            is_read &= not (is_user and switch and value is not None)
        elif key in _TYPE_KEYS:
            is_read = _type(message) in ("", "text", *_AUDIO_TYPES)
        elif key in _AUDIO_KEYS or key in PATH_KEYS:
            is_read = key == audio or not value
        else:
            is_read = key not in OBJECT_KEYS or value is None or bool(audio) or _type(message) in _AUDIO_TYPES
        if not is_read:
            yield key
