"""Tokenize a row's text in the LLM's own chat format. Imports no torch, so that a data check does not need it."""

import re
import sys
from collections.abc import Sequence
from functools import cached_property, lru_cache
from os.path import commonprefix

from lowres.config.schema import Schema, dumped_if_set
from lowres.data.rows import BadRowError, Exchange, Row
from lowres.errors import LowresError, counted
from lowres.models.chat_rendering import CLIP_MASK, JinjaTemplate, Message, Renderer
from lowres.models.new_tokens import KEY
from lowres.models.token_backends import PythonTokenizer, RustTokenizer

# In a list of token ids, this marks where the row's next clip goes.
AUDIO = -1
# Lists of token ids that alternate: context, targets, context, targets...
Pieces = list[list[int]]
# While a template runs, private-use characters stand for a clip, and for each special token in the user's text.
_MASKS = "[\U000f0000-\U000ffffd]"
OPEN_THINK_BLOCK = re.compile(r"<([\w:]*think\w*)>(\s*)\Z")
_TEST_RESPONSES = ("The end", "a", " a", "  a", "\na", "\n\n a", "12", ".", "'s", "/", "何")


class TurnTemplate(Schema):
    """The fixed text that a chat template puts around prompts and responses."""

    opening: list[str]  # before the first prompt; two parts around a system prompt
    between: str  # between a prompt and its response
    closing: str  # after a response, up to and including the end-of-turn token
    earlier: list[str] | None  # for a turn before the last: `between`, `closing`, the text up to the next prompt
    # If the generation prompt does not end in `between`: how it ends, and the text that leads from there to an answer.
    generation: list[str] | None = dumped_if_set(None)

    def around_answer(self, *, is_last: bool) -> Sequence[str]:
        return self.earlier if self.earlier and not is_last else (self.between, self.closing, "")

    def reasoning_in(self, response: str) -> str | None:
        """Return the rest of a response that begins with the think block which the generation prompt has opened."""
        opened = self.generation and OPEN_THINK_BLOCK.search(self.generation[0])
        if not (opened and response.lstrip().startswith(tag := f"<{opened[1]}>")):
            return None
        return response.lstrip().removeprefix(tag).removeprefix(opened[2])


class Transcription(Schema):
    """A model's transcription mode, whose prompt is the clip's language."""

    before: str
    after: str
    language: str  # for rows that name none
    codes: dict[str, str]  # by the language's English name

    @classmethod
    def of(cls, before: str, after: str, language: str, codes: dict[str, str]) -> "Transcription":
        mode = cls(before=before, after=after, language=language, codes=codes)
        try:
            mode.prompt(None)
        except BadRowError as error:
            raise LowresError(str(error), key="model.language", fix="give a code such as `de`") from error
        return mode

    def prompt(self, language: str | None) -> str:
        """Return the end of the prompt for a language: a code, a tag like `sv-SE`, or an English name."""
        name = language or self.language
        code = self.codes.get(name.lower()) or re.split("[-_]", name.lower())[0]
        if not re.fullmatch("[a-z]{2}", code):
            raise BadRowError(f"the language `{name}` is not a two-letter code, or the English name of one")
        return self.before + code + self.after


class ChatSpec(Schema):
    model: str
    trusted: bool = False  # whether the model's own code may be run
    tokenizer: str | None  # the text of tokenizer.json; None if only transformers can load the tokenizer
    special: list[str]  # the tokens that are spelt out in the user's text
    new_tokens: list[str] = dumped_if_set([])
    rows: int = sys.maxsize  # of the embeddings, with those of `new_tokens`
    eos_id: int | None
    other_stop_ids: list[int] = dumped_if_set([])
    system_prompt: str | None
    plain: TurnTemplate | None
    with_system: TurnTemplate | None
    jinja: JinjaTemplate | None = None
    rewrites: str | None = None  # a regular expression for texts that `jinja` may not print as they are
    clips: list[list[str]] | None = None  # for each clip of a row, the text before it and after it
    prompt_is_system: bool = False  # the prompt goes in the system turn, and the user's turn holds only the clip
    heading: list[str] | None = None  # the default header of an answer, and the token that ends a header
    instructions: list[int] | None = None  # if set, LTU's format replaces the chat; these ids begin a text
    transcription: Transcription | None = dumped_if_set(None)

    @property
    def has_generation_prompt(self) -> bool:
        """Whether the template's generation prompt differs from the text that it prints before an answer."""
        return any(it and it.generation for it in (self.plain, self.with_system))

    def without_generation_prompt(self) -> "ChatSpec":
        plain, with_system = (it and it.changed(generation=None) for it in (self.plain, self.with_system))
        return self.changed(plain=plain, with_system=with_system)


class _UserText(str):
    """Text from the user's data, which is never tokenized into special tokens."""


class ChatFormat:
    """Tokenizes rows as chats. The targets are each response and the end-of-turn token after it."""

    def __init__(self, spec: ChatSpec) -> None:
        self.spec = spec
        self._backend = (
            RustTokenizer(spec.tokenizer)
            if spec.tokenizer
            else PythonTokenizer(spec.model, spec.trusted, spec.new_tokens, spec.rows)
        )
        self._ids = lru_cache(4096)(self._backend.ids)
        self._special = re.compile(f"({'|'.join(map(re.escape, spec.special)) or '(?!)'})")
        self._rewritten = None if spec.rewrites is None or spec.prompt_is_system else re.compile(spec.rewrites)
        self._places_clips = bool(spec.jinja and spec.jinja.audio) and not spec.prompt_is_system
        self.lead = lru_cache(self._encode_lead)
        self._prompt_ids, self._lead_in = lru_cache(4096)(self._encode_prompt), lru_cache(self._find_lead_in)
        template = self._template(None)
        self.before_audio = self._encode(*self._opening(None), self._around_clip(0)[0])
        self.end_id = self._ids(template.closing)[-1]
        self.stop_ids = sorted({self.end_id, *([] if spec.eos_id is None else [spec.eos_id]), *spec.other_stop_ids})

    def question(self, prompt: str) -> list[int]:
        """Return the token ids that generation starts from: one clip, and then the prompt."""
        pieces, asked = self.tokenize(Row((), (Exchange(("", prompt), ""),)))
        if token := self.token_without_row(pieces):
            problem = f"the prompt holds `{token}`, which is beyond the LLM's embeddings"
            raise LowresError(problem, fix=f"remove it, or train with it in `{KEY}`")
        return pieces[0] if asked is None else [token for piece in pieces for token in piece][:asked]

    def require_rows_for_template(self) -> None:
        if token := self.token_without_row(self.tokenize(Row((), (Exchange(("", ""), ""),)))[0]):
            problem = f"the chat template puts `{token}` in every row, and it is beyond the LLM's embeddings"
            raise LowresError(problem, key="model", fix=f'add it to `{KEY}`: ["{token}"]')

    def token_without_row(self, pieces: Pieces) -> str | None:
        """Return the last of the tokenizer's tokens among these, if the embeddings end before it."""
        if self._every_token_has_a_row:
            return None
        last = max((max(piece) for piece in pieces if piece), default=0)
        return self._backend.text([last]) if last >= self.spec.rows else None

    def is_plain(self, row: Row) -> bool:
        """Whether a row has no special token, and nothing that the chat template may rewrite. Most rows are plain."""
        has_special = self._special.search("\0".join(self._texts(row)))
        return not (has_special or self._may_be_rewritten(row)) and self._reasoning(row) is None

    def spelt_out(self, row: Row) -> list[str]:
        """Return the special tokens in a row's text, which are tokenized as ordinary text."""
        return list(dict.fromkeys(token for text in self._texts(row) for token in self._special.findall(text)))

    def loses_words(self, row: Row) -> bool:
        """Whether the chat template leaves out some of a row's text, as some do with reasoning."""
        row = row if self._reasoning(row) is None else _unanswered(row)
        return self._may_be_rewritten(row) and self._renderer.leaves_out_words(
            self._masked(row.exchanges, row.system)[0]
        )

    def tokenize(self, row: Row, *, as_written: bool = False) -> tuple[Pieces, int | None]:
        """Tokenize a row. Also return the number of tokens before the response, or None if it is the last piece.

        With `as_written`, the text is put between the template's fixed parts, even if the template would rewrite it.
        """
        if not as_written and (reasoning := self._reasoning(row)) is not None:
            # A template may drop the reasoning or open its block twice, but the model goes on from the open block.
            template, (pieces, _) = self._template(row.system), self.tokenize(_unanswered(row))
            assert template.generation
            return [
                *pieces[:-1],
                self._encode_after(template.generation[0], _UserText(reasoning), template.closing),
            ], None
        exchanges, system = row.exchanges, row.system
        if row.input:
            *first, last = exchanges[0].asked
            exchanges = (exchanges[0]._replace(asked=(*first, f"{last}\n\n{row.input}")),)
        if self.spec.prompt_is_system:
            prompt, response = one_exchange(exchanges)
            context, answer = self.pieces([Exchange(("", ""), self.without_heading(response))], prompt or system)
            if self.spec.heading:
                usual, mark = self.spec.heading
                answer = self._encode(_UserText(response.rpartition(mark)[0] or usual), mark) + answer
            return [context, answer], None
        pieces, lead = self.pieces(exchanges, system), self.lead(system)
        if not as_written and self._may_be_rewritten(row):
            pieces, lead = self._rendered_pieces(exchanges, system)
        for at in reversed(row.untrained):
            pieces[2 * at : 2 * at + 3] = [[token for piece in pieces[2 * at : 2 * at + 3] for token in piece]]
        return pieces, sum(map(len, pieces[:-1])) + len(lead) if lead else None

    def _encode_lead(self, system: str | None) -> list[int]:
        """Return the ids between the generation prompt and the last answer, such as an empty think block.

        They are trained, so that the model gives them to any server. lowres's own generation starts after them.
        """
        generation = self._template(system).generation
        return self._encode_after(generation[0], generation[1].rstrip(" ")) if generation and generation[1] else []

    def pieces(self, exchanges: Sequence[Exchange], system: str | None = None) -> Pieces:
        """Tokenize a conversation as written. The inner lists are shared between rows, and must not be changed."""
        template, pieces, previous, clips = self._template(system), [], None, 0
        if len(exchanges) > 1 and template.earlier is None:
            raise BadRowError("several turns are not supported with this LLM's chat template")
        for number, (asked, response) in enumerate(exchanges, start=1):
            between, closing, to_next = template.around_answer(is_last=number == len(exchanges))
            asks, lead = between, []
            if template.generation and number == len(exchanges):
                asks, between, lead = template.generation[0], "".join(template.generation), self.lead(system)
            pieces += [
                self._prompt_ids(system, previous, clips, asked, asks),
                lead + self._encode_response(self._lead_in(between, closing), between, response, closing),
            ]
            previous, clips = (closing, to_next), clips + len(asked) - 1
        return pieces

    def spell(self, ids: list[int]) -> str:
        """Return the text of these tokens, special ones included."""
        return self._backend.text(ids)

    def decode(self, ids: list[int]) -> str:
        return self.without_heading(self._backend.text([token for token in ids if token not in self.stop_ids])).strip()

    def without_heading(self, answer: str) -> str:
        return answer.rpartition(self.spec.heading[1])[2] if self.spec.heading else answer

    def _texts(self, row: Row) -> list[str]:
        texts = [(self.spec.system_prompt if row.system is None else row.system) or "", row.input]
        for asked, response in row.exchanges:
            texts += *asked, self.without_heading(response)
        return texts

    def _reasoning(self, row: Row) -> str | None:
        return self._template(row.system).reasoning_in(row.exchanges[-1].response)

    def _may_be_rewritten(self, row: Row) -> bool:
        if self._places_clips:
            # A template may move a clip to the front, or trim the space that follows it.
            trims = self._rewritten and self._rewritten.search(" ")
            if any(any(asked[:-1]) or (trims and not asked[-1]) for asked, _ in row.exchanges):
                return True
        return bool(self._rewritten and any(map(self._rewritten.search, filter(None, self._texts(row)))))

    @cached_property
    def _every_token_has_a_row(self) -> bool:
        return self._backend.last_id() < self.spec.rows

    @cached_property
    def _renderer(self) -> Renderer:
        assert self.spec.jinja
        return Renderer(self.spec.jinja)

    def _masked(self, exchanges: Sequence[Exchange], system: str | None) -> tuple[list[Message], dict[str, str]]:
        """Return a conversation's messages, and the text that each mask in them stands for."""
        masks: dict[str, str] = {}

        def masked(text: str) -> str:
            hidden = f"{self._special.pattern}|{_MASKS}"
            return re.sub(hidden, lambda it: masks.setdefault(it[0], chr(ord(CLIP_MASK) + 1 + len(masks))), text)

        system = self.spec.system_prompt if system is None else system
        messages = [] if system is None else [("system", masked(system))]
        for asked, response in exchanges:
            messages += ("user", CLIP_MASK.join(map(masked, asked))), ("assistant", masked(response))
        return messages, {mask: text for text, mask in masks.items()}

    def _rendered_pieces(self, exchanges: Sequence[Exchange], system: str | None) -> tuple[Pieces, list[int]]:
        """Tokenize a conversation as the chat template itself prints it. Also return its last answer's lead."""
        messages, masks = self._masked(exchanges, system)
        fixed = [self._template(system).around_answer(is_last=at == 1) for at in range(len(exchanges), 0, -1)]
        turns = self._renderer.turns(messages, [between for between, _, _ in fixed])
        if sum(turn.context.count(CLIP_MASK) for turn in turns) != sum(len(it.asked) - 1 for it in exchanges):
            raise BadRowError("the LLM's chat template leaves out or repeats its clip")
        template, last_lead = self._template(system), []
        if template.generation and turns[-1].context.endswith(template.between):
            context = turns[-1].context.removesuffix(template.between) + template.generation[0]
            turns[-1], last_lead = turns[-1]._replace(context=context), self.lead(system)

        def unmasked(text: str) -> list[str]:
            return [_UserText(masks[it]) if it in masks else it for it in re.split(f"({_MASKS})", text)]

        pieces: Pieces = []
        previous, clips = "", 0
        for (context, answer), (_, closing, _) in zip(turns, fixed, strict=True):
            asked = context[len(commonprefix([context, previous])) :].rstrip(" ")  # noqa: RUF071
            *before_clips, last = asked.split(CLIP_MASK)
            lead, ids = previous, []
            for text in before_clips:
                before, after = ("", "") if self._places_clips else self._around_clip(clips)
                ids += [*self._encode(lead, *unmasked(text), before), AUDIO]
                lead, clips = after, clips + 1
            ids += self._encode(lead, *unmasked(last))
            spaces, lead_in = context[len(context.rstrip(" ")) :], re.split(_MASKS, asked)[-1]
            targets = self._encode_after(lead_in, spaces, *unmasked(answer), closing)
            pieces += ids[len(self._ids(previous)) :], targets
            previous = closing
        return [*pieces[:-1], last_lead + pieces[-1]], last_lead

    def _template(self, system: str | None) -> TurnTemplate:
        template = self.spec.plain if system is None and self.spec.system_prompt is None else self.spec.with_system
        if template is None:
            raise BadRowError("a system prompt is not supported by this LLM's chat template")
        return template

    def _opening(self, system: str | None) -> list[str]:
        first, *rest = self._template(system).opening
        return [first, _UserText(self.spec.system_prompt if system is None else system), *rest] if rest else [first]

    def _around_clip(self, clip: int) -> list[str]:
        known = self.spec.clips
        if known and clip >= len(known):
            raise BadRowError(f"over {counted(len(known), 'clip')} in a row are not supported with this chat template")
        return known[clip] if known else ["", ""]

    def _encode_prompt(
        self, system: str | None, previous: tuple[str, str] | None, clips: int, asked: tuple[str, ...], between: str
    ) -> list[int]:
        # A later turn is tokenized after the previous turn's end, since some tokenizers mark the start of a text.
        lead, repeated = (list(previous), len(self._ids(previous[0]))) if previous else (self._opening(system), 0)
        ids: list[int] = []
        for number, text in enumerate(asked[:-1], start=clips):
            before, after = self._around_clip(number)
            ids += [*self._encode(*lead, _UserText(text), before), AUDIO]
            lead = [after]
        # Tokenizers join a space to the next word, so a trailing space belongs to the response.
        return (ids + self._encode(*lead, _UserText(asked[-1]), between.rstrip(" ")))[repeated:]

    def _encode_response(self, lead_in: str, between: str, response: str, closing: str) -> list[int]:
        return self._encode_after(lead_in, between[len(between.rstrip(" ")) :], _UserText(response), closing)

    def _encode_after(self, lead_in: str, *answer: str) -> list[int]:
        """Tokenize an answer as it follows `lead_in`, or alone if a token would span both and so change the prompt."""
        start, whole = self._ids(lead_in), self._encode(lead_in, *answer)
        return whole[len(start) :] if whole[: len(start)] == start else self._encode(*answer)

    def _find_lead_in(self, between: str, closing: str) -> str:
        """Return only the end of `between` if that gives responses the same ids. Tokenizing is most of a data check."""
        whole = between.rstrip(" ")
        short = "".join(re.findall(r"\s+\Z|\S+\Z", whole)[:1])
        same = (
            self._encode_response(short, between, text, closing) == self._encode_response(whole, between, text, closing)
            for text in _TEST_RESPONSES
        )
        return short if all(same) else whole

    def _encode(self, *parts: str) -> list[int]:
        """Tokenize the parts as one text. What looks like a special token in the user's text stays ordinary text."""
        ids: list[int] = []
        pending = ""
        for part in parts:
            if type(part) is not _UserText or not self._special.search(part):
                pending += part
                continue
            for position, piece in enumerate(self._special.split(part)):
                if position % 2:
                    ids += self._ids(pending) + self._ids(piece, True)
                    pending = ""
                else:
                    pending += piece
        return ids + self._ids(pending)


class InstructionFormat(ChatFormat):
    """LTU's format: the audio, and then one text. All of the text's tokens are targets, except the first."""

    def tokenize(self, row: Row, *, as_written: bool = False) -> tuple[Pieces, int]:
        prompt, response = one_exchange(row.exchanges)
        if row.system is not None:
            raise BadRowError("a system prompt is not supported by this model")
        spoken = ("\n\n### Input:\n", _UserText(row.input)) if row.input else ()
        question = "### Instruction:\n", _UserText(prompt), *spoken, "\n\n### Response:\n"
        start = [AUDIO, *(self.spec.instructions or ())]
        ids = start + self._encode(*question, _UserText(response)) + self.stop_ids[:1]
        return [ids[:2], ids[2:]], len(start + self._encode(*question))


class TranscriptionFormat(ChatFormat):
    """A clip and its language, and then its transcript. A row's prompt is not used."""

    def tokenize(self, row: Row, *, as_written: bool = False) -> tuple[Pieces, None]:
        assert self.spec.transcription
        (asked, response), *later = row.exchanges
        if later or len(asked) != 2 or row.task not in (None, "transcribe"):
            raise BadRowError("with `model.language`, a row must be one clip and its transcript")
        context, targets = self.pieces([Exchange(("", ""), response)])
        return [context + self._ids(self.spec.transcription.prompt(row.language)), targets], None


def text_format(spec: ChatSpec) -> ChatFormat:
    if spec.transcription:
        return TranscriptionFormat(spec)
    return ChatFormat(spec) if spec.instructions is None else InstructionFormat(spec)


def _unanswered(row: Row) -> Row:
    return row._replace(exchanges=(*row.exchanges[:-1], row.exchanges[-1]._replace(response="")))


def one_exchange(exchanges: Sequence[Exchange]) -> tuple[str, str]:
    asked, response = exchanges[0]
    if len(exchanges) > 1 or len(asked) != 2 or asked[0]:
        raise BadRowError("only one clip and then one question are supported by this model")
    return asked[1], response
