"""A row's text as token ids, in the LLM's own chat format."""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from lowres.errors import LowresError
from lowres.models.pretrained import Pretrained

# Stand-ins for the user's text, so that the template is rendered once and never sees it.
_SYSTEM, _USER, _ASSISTANT = "LOWRESSYSTEM", "LOWRESUSER", "LOWRESASSISTANT"
# Some templates print today's date, which would make the training text depend on the day.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01')"
    " | replace('%b', 'Jan') | replace('%B', 'January') }}{% endmacro %}"
)


class _Plain(str):
    """The user's text, in which nothing is a special token."""


@dataclass(frozen=True)
class Turn:
    """What follows the audio. The loss falls on `response`, which ends with the end-of-turn token."""

    prompt: list[int]
    response: list[int]


class ChatFormat:
    """The user's turn is the audio and then the prompt; the assistant's turn is the response."""

    def __init__(self, source: Pretrained, system_prompt: str | None) -> None:
        self._source = source
        self._tokenizer: Any = source.load(AutoTokenizer, "tokenizer")
        added = self._tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} | set(self._tokenizer.all_special_tokens)
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")
        if not self._ids("a", plain=True):
            raise LowresError(f"{source.name} has no tokenizer", key=source.key, fix="add its tokenizer.json")

        render = self._from_template if self._tokenizer.chat_template else self._without_template
        opening, between, closing = render(system_prompt is not None)
        before, _, after = opening.partition(_SYSTEM)
        self.before_audio = self._encode(before, _Plain(system_prompt or ""), after)
        # Tokenizers join a space to the word after it, so it is the response's to predict.
        self._between = between.rstrip(" ")
        self._space = between[len(self._between) :]
        self._closing = self._up_to_end_of_turn(closing)
        self.stop_ids = sorted({self._ids(self._closing)[-1], self._tokenizer.eos_token_id} - {None})

    def prompt(self, text: str) -> list[int]:
        return self._encode(_Plain(text), self._between)

    def turn(self, prompt: str, response: str) -> Turn:
        asked = self.prompt(prompt)
        answer = (self._space, _Plain(response), self._closing)
        whole = self._encode(_Plain(prompt), self._between, *answer)
        # If a token spans the border, the prompt must still be what generation will see.
        return Turn(asked, whole[len(asked) :] if whole[: len(asked)] == asked else self._encode(*answer))

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token not in self.stop_ids]).strip()

    def _from_template(self, has_system: bool) -> list[str]:
        turns = [("system", _SYSTEM)] * has_system + [("user", _USER), ("assistant", _ASSISTANT)]
        key = "model.system_prompt" if has_system else self._source.key
        fix = "remove `model.system_prompt`" if has_system else "give the model a chat template that takes plain text"
        try:
            text = self._tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns],
                tokenize=False,
                chat_template=_FIXED_DATE + self._tokenizer.get_chat_template(),
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise LowresError(f"the LLM's chat template failed: {error}", key=key, fix=fix) from error
        if re.findall(f"{_SYSTEM}|{_USER}|{_ASSISTANT}", text) != [content for _, content in turns]:
            raise LowresError("the LLM's chat template does not print each turn once, in order", key=key, fix=fix)
        return re.split(f"{_USER}|{_ASSISTANT}", text)

    def _without_template(self, has_system: bool) -> list[str]:
        tokenizer = self._tokenizer
        adds_bos = tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        return [(tokenizer.bos_token if adds_bos else "") + f"{_SYSTEM}\n" * has_system, "\n", ""]

    def _up_to_end_of_turn(self, closing: str) -> str:
        if end := self._special.search(closing):
            return closing[: end.end()]
        if self._tokenizer.eos_token is None:
            raise LowresError(
                f"the tokenizer of {self._source.name} has no EOS token, so answers could never end",
                key=self._source.key,
                fix="set `eos_token` in its tokenizer_config.json",
            )
        return closing.rstrip() + self._tokenizer.eos_token

    def _encode(self, *parts: str) -> list[int]:
        """As one text, except that what only looks like a special token is spelt out."""
        ids: list[int] = []
        run = ""
        for part in parts:
            for position, piece in enumerate(self._special.split(part) if isinstance(part, _Plain) else [part]):
                if position % 2:
                    ids += self._ids(run) + self._ids(piece, plain=True)
                    run = ""
                else:
                    run += piece
        return ids + self._ids(run)

    def _ids(self, text: str, *, plain: bool = False) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=plain, verbose=False).input_ids
