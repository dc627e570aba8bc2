"""Read an LLM's tokenizer and chat template into a `ChatSpec`, which needs neither transformers nor torch."""

import re
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer, TokenizersBackend

from lowres.errors import LowresError
from lowres.models.chat import ChatSpec, Frame
from lowres.models.pretrained import Pretrained

# Stand-ins for the user's text, so that the template is rendered beforehand and never sees it.
_SYSTEM, _USER, _ASSISTANT = "LOWRESSYSTEM", "LOWRESUSER", "LOWRESASSISTANT"
_STAND_INS = f"{_SYSTEM}|{_USER}|{_ASSISTANT}"
# Some templates print today's date, which would make the training text depend on the day.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01')"
    " | replace('%b', 'Jan') | replace('%B', 'January') }}{% endmacro %}"
)


def read_chat_spec(source: Pretrained, system_prompt: str | None) -> ChatSpec:
    tokenizer = source.load(AutoTokenizer, "tokenizer")
    if not tokenizer("a", add_special_tokens=False).input_ids:
        raise LowresError(f"{source.name} has no tokenizer", key=source.key, fix="add its tokenizer.json")
    added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    special = sorted(added | set(tokenizer.all_special_tokens), key=lambda token: (-len(token), token))
    frames = [_frame(tokenizer, special, has_system) for has_system in (False, True)]
    if isinstance(problem := frames[system_prompt is not None], str):
        if system_prompt is not None:
            raise LowresError(problem, key="model.system_prompt", fix="remove `model.system_prompt`")
        fix = (
            "set `eos_token` in its tokenizer_config.json"
            if "EOS" in problem
            else "give the model a chat template that takes plain text"
        )
        raise LowresError(problem, key=source.key, fix=fix)
    plain, with_system = (frame if isinstance(frame, Frame) else None for frame in frames)
    return ChatSpec(
        model=source.name,
        tokenizer=tokenizer.backend_tokenizer.to_str() if isinstance(tokenizer, TokenizersBackend) else None,
        special=special,
        eos_id=tokenizer.eos_token_id,
        system_prompt=system_prompt,
        plain=plain,
        with_system=with_system,
    )


def _frame(tokenizer: Any, special: list[str], has_system: bool) -> Frame | str:
    """Or why there is none."""
    render = _from_template if tokenizer.chat_template else _without_template
    one, two = (render(tokenizer, has_system, turns) for turns in (1, 2))
    if isinstance(one, str):
        return one
    *opening, between, after = one
    closing, _ = _at_end_of_turn(after, special, tokenizer.eos_token)
    if closing is None:
        return "the LLM's tokenizer has no EOS token, so answers could never end"
    earlier = None
    # A template that moves its system prompt to the last turn cannot be cut into turns.
    if not isinstance(two, str) and two[:-4] == opening and two[-2:] == [between, after]:
        end, rest = _at_end_of_turn(two[-3], special, tokenizer.eos_token)
        earlier = [two[-4], end or "", rest]
    return Frame(opening=opening, between=between, closing=closing, earlier=earlier)


def _from_template(tokenizer: Any, has_system: bool, exchanges: int) -> list[str] | str:
    turns = [("system", _SYSTEM)] * has_system + [("user", _USER), ("assistant", _ASSISTANT)] * exchanges
    try:
        text = tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns],
            tokenize=False,
            chat_template=_FIXED_DATE + tokenizer.get_chat_template(),
        )
    except (TemplateError, TypeError, ValueError) as error:
        return f"the LLM's chat template failed: {error}"
    if re.findall(_STAND_INS, text) != [content for _, content in turns]:
        return "the LLM's chat template does not print each turn once, in order"
    return re.split(_STAND_INS, text)


def _without_template(tokenizer: Any, has_system: bool, exchanges: int) -> list[str]:
    adds_bos = tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    return [tokenizer.bos_token if adds_bos else "", *["\n"] * has_system, *["\n", ""] * exchanges]


def _at_end_of_turn(text: str, special: list[str], eos: str | None) -> tuple[str | None, str]:
    """Up to and including the token that ends an answer, and the rest."""
    if special and (end := re.search("|".join(map(re.escape, special)), text)):
        return text[: end.end()], text[end.end() :]
    return eos and text.rstrip() + eos, ""
