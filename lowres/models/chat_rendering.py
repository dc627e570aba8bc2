"""Run a chat template on one row, without transformers. Only rows whose text it may rewrite need this."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lowres.config.schema import Schema, dumped_if_set
from lowres.data.rows import BadRowError

Message = tuple[str, str]  # a role, and its text
# Some templates print today's date, which would make the training text depend on the day.
FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01')"
    " | replace('%b', 'Jan') | replace('%B', 'January') }}{% endmacro %}"
)
CLIP_MASK = "\U000f0000"  # a private-use character, which stands for a clip in a message
_ANSWER = "LOWRESANSWER"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_EDGE_SPACE = r"\A\s|\s\Z"
# Text that a template would change if it changed the case, or escaped or quoted its messages.
_ORDINARY_TEXT = "Aa 1.5, \"é\" & 'b' < \\ c"


class RenderedTurn(NamedTuple):
    context: str  # from the end of the answer before, whose closing it begins with
    answer: str


class JinjaTemplate(Schema):
    source: str
    variables: dict[str, str]  # such as `bos_token`
    # If the template places clips itself: its audio token, and what the processor puts before and after that.
    audio: list[str] | None = dumped_if_set(None)


class Renderer:
    def __init__(self, template: JinjaTemplate) -> None:
        self._variables, self._audio = template.variables, template.audio
        # This tag of transformers only marks the answers.
        self._source = _GENERATION_TAG.sub(
            lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", template.source
        )
        self._jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)

    @cached_property
    def _template(self) -> Template:
        return self._jinja.from_string(FIXED_DATE + self._source, {"raise_exception": _refuse, **self._variables})

    def render(self, messages: Sequence[Message], *, asks: bool = False) -> str:
        listed = [
            {"role": role, "content": content_parts(text) if self._audio and role == "user" else text}
            for role, text in messages
        ]
        try:
            text = self._template.render(messages=listed, add_generation_prompt=asks, tools=None, documents=None)
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRowError(f"the LLM's chat template refuses it: {error}") from error
        return text.replace(self._audio[0], CLIP_MASK.join(self._audio[1:])) if self._audio else text

    def turns(self, messages: Sequence[Message], betweens: Sequence[str]) -> list[RenderedTurn]:
        """Render a conversation, and split it at its answers. `betweens` has what usually comes before each answer."""
        text, turns, done = self.render(messages), [], 0
        answers = (at for at, (role, _) in enumerate(messages) if role == "assistant")
        for at, between in zip(answers, betweens, strict=True):
            before, _, after = self.render([*messages[:at], ("assistant", _ANSWER), *messages[at + 1 :]]).rpartition(
                _ANSWER
            )
            start, end = len(before), len(text) - len(after)
            if not text.startswith(before):  # as when reasoning takes the place of an empty think block
                start = len(commonprefix([text, before, self.render(messages[:at], asks=True)]))  # noqa: RUF071
            if not (text.endswith(after) and max(done, len(before) - len(between)) <= start <= end):
                raise BadRowError("its answer cannot be told apart in what the LLM's chat template makes of it")
            turns.append(RenderedTurn(text[done:start], text[start:end]))
            done = end
        return turns

    def leaves_out_words(self, messages: Sequence[Message]) -> bool:
        written, rendered = (" ".join(text for _, text in messages), self.render(messages))
        return not Counter(re.findall(r"\w+", written.casefold())) <= Counter(re.findall(r"\w+", rendered.casefold()))

    def sought_texts(self) -> set[str]:
        """Return the constants that the template may look for in a message, such as `</think>`."""
        return {it.value for it in _operands(self._jinja.parse(self._source)) if isinstance(it.value, str) and it.value}

    def trigger_pattern(self, roles: Sequence[str]) -> str | None:
        """Return a regular expression that finds every text which the template may not print as it is, if any."""
        sought = sorted(self.sought_texts())
        words = [text for text in sought if re.fullmatch(r"[\w ,]+", text)]

        def changes(text: str) -> bool:
            try:
                expected = self.render([(role, _ANSWER) for role in roles]).replace(_ANSWER, text)
                return self.render([(role, text) for role in roles]) != expected
            except BadRowError:
                return True

        if changes("a".join([_ORDINARY_TEXT, *words, ""])):
            return ""
        patterns = [re.escape(text) for text in sought if text not in words] + [_EDGE_SPACE] * changes("\n a \n")
        return "|".join(patterns) or None


def content_parts(text: str) -> list[dict[str, str]]:
    """Split a user's message at its clips, into the list that the template of a model with audio takes."""
    parts = filter(None, re.split(f"({CLIP_MASK})", text))
    return [{"type": "audio", "audio": "clip"} if it == CLIP_MASK else {"type": "text", "text": it} for it in parts]


def _operands(tree: nodes.Template) -> Iterator[nodes.Const]:
    for node in tree.find_all((nodes.Call, nodes.Filter, nodes.Compare, nodes.Assign)):
        if isinstance(node, nodes.Compare):
            values: list[Any] = [node.expr, *(operand.expr for operand in node.ops)]
        elif isinstance(node, nodes.Assign):
            values = [node.node]
        elif isinstance(node, nodes.Filter) or (isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr)):
            values = node.args
        else:
            continue
        yield from (value for value in values if isinstance(value, nodes.Const))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
