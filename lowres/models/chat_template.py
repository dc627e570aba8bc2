"""Read an LLM's tokenizer and chat template into a `ChatSpec`, which needs neither transformers nor torch."""

import copy
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import AutoTokenizer, TokenizersBackend

from lowres.errors import LowresError
from lowres.models.chat import OPEN_THINK_BLOCK, ChatSpec, TurnTemplate
from lowres.models.chat_rendering import CLIP_MASK, FIXED_DATE, JinjaTemplate, Renderer, content_parts
from lowres.models.new_tokens import add_tokens
from lowres.models.pretrained import Pretrained

# Placeholders for the user's text, so that the template is rendered in advance and never sees that text.
_SYSTEM, _USER, _ASSISTANT = "LOWRESSYSTEM", "LOWRESUSER", "LOWRESASSISTANT"
_PLACEHOLDERS = f"{_SYSTEM}|{_USER}|{_ASSISTANT}"
_MAX_CLIPS = 16
_NO_EOS = "the LLM's tokenizer has no EOS token, so answers could never end"
_SET_EOS = "set `eos_token` in its tokenizer_config.json"


class AudioTemplate(NamedTuple):
    """The chat template of a model that takes audio, with its audio token."""

    template: str
    token_id: int
    around: tuple[str, ...] = ("", "")  # what the processor puts before and after a clip's tokens
    takes_parts: bool = True  # if false, a message is plain text, with the audio token in it


class LlmTokenizer:
    """An LLM's tokenizer with the stage's new tokens. The pretrained embeddings have this many `rows`."""

    def __init__(
        self, source: Pretrained, tokens: Sequence[str] = (), rows: int = sys.maxsize, loader: Any = AutoTokenizer
    ) -> None:
        self.source, self.tokens = source, list(tokens)
        self.stock = source.load(loader, "tokenizer")
        if not self.stock("a", add_special_tokens=False).input_ids:
            raise LowresError(f"{source.name} has no tokenizer", key=source.key, fix="add its tokenizer.json")
        self.new = add_tokens(self.stock, tokens, rows)
        self.rows = max(rows, max(self.new.ids, default=0) + 1)


def read_chat_spec(
    source: Pretrained, system_prompt: str | None, audio: AudioTemplate | None = None, words: LlmTokenizer | None = None
) -> ChatSpec:
    """Read the chat format of the LLM in `source`. By default its tokenizer has no new tokens."""
    words = words or LlmTokenizer(source)
    tokenizer = copy.copy(words.stock)  # an export saves it, with its own template
    if audio:
        tokenizer.chat_template = audio.template
    templates = [_turn_template(tokenizer, _special_tokens(tokenizer), has_system) for has_system in (False, True)]
    if isinstance(problem := templates[system_prompt is not None], str):
        if system_prompt is not None:
            raise LowresError(problem, key="model.system_prompt", fix="remove `model.system_prompt`")
        raise LowresError(
            problem,
            key=source.key,
            fix=_SET_EOS if problem == _NO_EOS else "give the model a chat template that takes plain text",
        )
    plain, with_system = (template if isinstance(template, TurnTemplate) else None for template in templates)
    placing = audio if audio and audio.takes_parts else None
    clips = _around_clips(tokenizer, placing, source) if placing else None
    spec = _spec(words, system_prompt=system_prompt, plain=plain, with_system=with_system, clips=clips)
    return _with_jinja(spec, tokenizer, placing) if tokenizer.chat_template else spec


def _with_jinja(spec: ChatSpec, tokenizer: Any, audio: AudioTemplate | None) -> ChatSpec:
    """Add the template itself, for the rows that it rewrites."""
    variables = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    clip = [tokenizer.convert_ids_to_tokens(audio.token_id), *audio.around] if audio else None
    renderer = Renderer(jinja := JinjaTemplate(source=tokenizer.get_chat_template(), variables=variables, audio=clip))
    template = spec.with_system or spec.plain
    assert template
    roles = ["system"] * bool(spec.with_system) + ["user", "assistant"] * (2 if template.earlier else 1)
    # A token that the template looks for in the text, such as `</think>`, belongs there.
    fixed = template.closing + template.opening[0] + "".join(clip or ())
    sought = {text for text in renderer.sought_texts() if text not in fixed}
    special = [token for token in spec.special if token not in sought]
    return spec.changed(jinja=jinja, rewrites=renderer.trigger_pattern(roles), special=special)


def read_instruction_spec(source: Pretrained, words: LlmTokenizer | None = None) -> ChatSpec:
    words = words or LlmTokenizer(source)
    tokenizer = words.stock
    if tokenizer.eos_token is None:
        raise LowresError(_NO_EOS, key=source.key, fix=_SET_EOS)
    template = TurnTemplate(opening=[""], between="", closing=tokenizer.eos_token, earlier=None)
    first = [tokenizer.bos_token_id] * _adds_bos(tokenizer)
    return _spec(words, system_prompt=None, plain=template, with_system=None, instructions=first)


def _spec(words: LlmTokenizer, **values: Any) -> ChatSpec:
    source, tokenizer = words.source, words.stock
    definition = tokenizer.backend_tokenizer.to_str() if isinstance(tokenizer, TokenizersBackend) else None
    # A token that ends a turn is spelt out even if it is listed: no answer could go on after it.
    closings = [tokenizer.eos_token or "", *(it.closing for it in (values["plain"], values["with_system"]) if it)]
    as_one = {token for token in words.tokens if not any(closing.endswith(token) for closing in closings)}
    return ChatSpec(
        model=source.name,
        trusted=source.trusted,
        tokenizer=definition,
        special=[token for token in _special_tokens(tokenizer) if token not in as_one],
        new_tokens=words.tokens,
        rows=words.rows,
        eos_id=tokenizer.eos_token_id,
        **values,
    )


def _special_tokens(tokenizer: Any) -> list[str]:
    added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    return sorted(added | set(tokenizer.all_special_tokens), key=lambda token: (-len(token), token))


def _adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id)


def _around_clips(tokenizer: Any, audio: AudioTemplate, source: Pretrained) -> list[list[str]]:
    """Return the text before and after each clip in a user's turn. Some templates number clips, and some take one."""
    token, found, shorter = tokenizer.convert_ids_to_tokens(audio.token_id), [], None
    for count in range(_MAX_CLIPS + 1):
        content = content_parts(CLIP_MASK * count + _USER)
        text = _render(tokenizer, [{"role": "user", "content": content}]).partition(_USER)[0]
        if shorter is not None:
            added = text.removeprefix(shorter)
            if not token or added == text or added.count(token) != 1:
                break
            before, after = added.split(token)
            found.append([before + audio.around[0], audio.around[1] + after])
        shorter = text
    if not found:
        raise LowresError(
            f"the chat template of {source.name} has no place for its audio token, {token}",
            key=source.key,
            fix="save the model's own processor in the same folder",
        )
    return found


def _render(tokenizer: Any, messages: list[dict[str, Any]], *, asks: bool = False) -> str:
    template = FIXED_DATE + tokenizer.get_chat_template()
    return tokenizer.apply_chat_template(messages, tokenize=False, chat_template=template, add_generation_prompt=asks)


def _turn_template(tokenizer: Any, special: list[str], has_system: bool) -> TurnTemplate | str:
    """Split the chat template into a `TurnTemplate`, or return the reason why that is not possible."""
    render = _from_template if tokenizer.chat_template else _without_template
    one, two = (render(tokenizer, has_system, turns) for turns in (1, 2))
    if isinstance(one, str):
        return one
    *opening, between, after = one
    closing, _ = _split_at_end_of_turn(after, special, tokenizer.eos_token)
    if closing is None:
        return _NO_EOS
    earlier = None
    # A template that moves its system prompt to the last turn cannot be cut into turns.
    if not isinstance(two, str) and two[:-4] == opening and two[-2:] == [between, after]:
        end, rest = _split_at_end_of_turn(two[-3], special, tokenizer.eos_token)
        if not (end and two[-3].startswith(end)):  # the template has no end of turn, so EOS goes where the last has it
            end, rest = closing, two[-3].removeprefix(after.rstrip()) if two[-3].strip() else ""
        earlier = [two[-4], end, rest]
    generation = _generation(tokenizer, has_system, between) if tokenizer.chat_template else None
    return TurnTemplate(opening=opening, between=between, closing=closing, earlier=earlier, generation=generation)


def _generation(tokenizer: Any, has_system: bool, between: str) -> list[str] | None:
    """Return how the generation prompt ends, and what leads from there to an answer, unless that is just `between`."""
    turns = [("system", _SYSTEM)] * has_system + [("user", _USER)]
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        prompt, unasked = (_render(tokenizer, messages, asks=asks) for asks in (True, False))
    except (TemplateError, TypeError, ValueError):
        return None
    ending = prompt.rpartition(_USER)[2]
    # A template that ignores `add_generation_prompt` has none, so `between` stands for it.
    if prompt == unasked or _USER not in prompt or ending.rstrip(" ") == between.rstrip(" "):
        return None
    if between.startswith(ending):
        return [ending, between.removeprefix(ending)]
    if opened := OPEN_THINK_BLOCK.search(ending):
        return [ending, f"{opened[2]}</{opened[1]}>{opened[2] * 2}"]
    return [ending, ""]


def _from_template(tokenizer: Any, has_system: bool, exchanges: int) -> list[str] | str:
    turns = [("system", _SYSTEM)] * has_system + [("user", _USER), ("assistant", _ASSISTANT)] * exchanges
    try:
        text = _render(tokenizer, [{"role": role, "content": content} for role, content in turns])
    except (TemplateError, TypeError, ValueError) as error:
        return f"the LLM's chat template failed: {error}"
    if re.findall(_PLACEHOLDERS, text) != [content for _, content in turns]:
        return "the LLM's chat template does not print each turn once, in order"
    return re.split(_PLACEHOLDERS, text)


def _without_template(tokenizer: Any, has_system: bool, exchanges: int) -> list[str]:
    return [tokenizer.bos_token if _adds_bos(tokenizer) else "", *["\n"] * has_system, *["\n", ""] * exchanges]


def _split_at_end_of_turn(text: str, special: list[str], eos: str | None) -> tuple[str | None, str]:
    """Split `text` after the token that ends an answer. If it has none, add EOS, or give None if there is no EOS."""
    if special and (end := re.search("|".join(map(re.escape, special)), text)):
        return text[: end.end()], text[end.end() :]
    return eos and text.rstrip() + eos, ""
