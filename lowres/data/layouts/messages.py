"""The layout of conversations, as used by LLaMA-Factory, ms-swift and transformers' chat templates."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from lowres.data.fields import KEEP_EMPTY_HINT, Fields, objects_of, required_text, text_of, value_of
from lowres.data.layouts.base import Layout
from lowres.data.rows import AudioSource, BadRowError, Exchange, Reading, Row, Segment

LISTS = ("messages", "conversations")
_AUDIO_MARKER = "<audio>"
_AUDIO_KEYS = ("audios", "audio", "audio_path", "audio_paths", "audio_file", "audio_filepath", "wav", "speech")
_OTHER_MEDIA = ("images", "image", "videos", "video", "tools")
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class MessageLayout(Layout):
    audio: str | None  # the key that `data.columns` names
    prompt: str  # for a user's turn that has a clip and no text
    reading: Reading
    name = "messages"
    prompts = LISTS

    @property
    def keys(self) -> Collection[str]:
        return {*LISTS, *_OTHER_MEDIA, *_AUDIO_KEYS, self.audio or "", "system", "offset"}

    def row(self, fields: Fields) -> Row:
        for kind in (*_OTHER_MEDIA, "offset"):
            if fields.get(kind) not in (None, "", [], "[]"):
                raise BadRowError(f"conversations with `{kind}` are not supported")
        key = self.audio or next((key for key in _AUDIO_KEYS if fields.get(key)), None)
        listed = value_of(fields, key) or []
        paths = [_path(item) for item in (listed if isinstance(listed, list) else [listed])]
        turns = [_turn(message, paths) for message in objects_of(fields, LISTS[LISTS[0] not in fields])]
        system = _text_only(turns.pop(0)) if turns and turns[0][0] == "system" else text_of(fields, "system") or None
        if self.reading.unanswered and turns and turns[-1][0] == "user":
            turns.append(("assistant", ("",)))
        roles = [role for role, _ in turns]
        if unknown := set(roles) - {"user", "assistant"}:
            raise BadRowError(f"a `{min(unknown)}` turn there is not supported")
        if roles[-1:] != ["assistant"] or roles != ["user", "assistant"] * (len(roles) // 2):
            raise BadRowError(
                f"turns must go user, assistant, and end with an answer; this row has {', '.join(roles) or 'none'}"
            )
        exchanges = [
            Exchange(asked, _text_only(answer)) for (_, asked), answer in zip(turns[::2], turns[1::2], strict=True)
        ]
        if not (self.reading.keeps_empty or all(exchange.response.strip() for exchange in exchanges)):
            raise BadRowError(f"an assistant's turn is empty{KEEP_EMPTY_HINT}")
        marks = sum(len(exchange.asked) - 1 for exchange in exchanges)
        if not marks:  # without markers, the clips go at the start of the conversation
            exchanges[0] = Exchange(("",) * len(paths) + exchanges[0].asked, exchanges[0].response)
        elif marks != len(paths):
            raise BadRowError(f"it has {marks} of {_AUDIO_MARKER}, and {len(paths)} in `audios`")
        exchanges = [it._replace(asked=("", self.prompt)) if it.asked == ("", "") else it for it in exchanges]
        return Row(tuple(Segment(AudioSource(path)) for path in paths), tuple(exchanges), system)


def _turn(message: Fields, paths: list[str]) -> tuple[str, tuple[str, ...]]:
    """Return a message's role, and its text split at the clips. Clips named in the message are added to `paths`."""
    role = required_text(message, "from" if "from" in message else "role").strip().lower()
    if message.get("tool_calls") or message.get("function_call"):
        raise BadRowError("tool calls are not supported")
    name = "value" if "value" in message else "content"
    if not isinstance(message.get(name), list):
        return _ROLES.get(role, role), tuple(re.split(f"{_AUDIO_MARKER}|<speech>", text_of(message, name) or ""))
    texts = [""]
    for part in objects_of(message, name):
        kind = required_text(part, "type")
        if kind == "text":
            texts[-1] += text_of(part, "text") or ""
        elif kind in ("audio", "audio_url"):
            paths.extend([_path(part[key]) for key in ("audio", "audio_url", "path", "url") if part.get(key)][:1])
            texts.append("")
        else:
            raise BadRowError(f"content of type `{kind}` is not supported")
    return _ROLES.get(role, role), tuple(texts)


def _text_only(turn: tuple[str, tuple[str, ...]]) -> str:
    role, texts = turn
    if len(texts) > 1:
        raise BadRowError(f"audio in the {role}'s turn is not supported")
    return texts[0]


def _path(item: Any) -> str:
    inner = (item.get("path") or item.get("url")) if isinstance(item, dict) else item
    return required_text({"audios": inner}, "audios")
