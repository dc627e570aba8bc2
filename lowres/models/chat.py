"""A row's text as token ids, in the LLM's own chat format. Imports no torch, so that data can be checked without."""

import re
from collections.abc import Sequence
from functools import lru_cache

from lowres.config.schema import Schema
from lowres.data.rows import BadRowError, Exchange, Row
from lowres.errors import counted
from lowres.models.token_backends import PythonTokenizer, RustTokenizer

# Among token ids, the place of the row's next clip.
AUDIO = -1
# By turns what is given, and what is to be predicted.
Pieces = list[list[int]]
_TRIALS = ("The end", "a", " a", "  a", "\na", "\n\n a", "12", ".", "'s", "/", "何")


class TurnTemplate(Schema):
    """The template's own text, around the user's."""

    opening: list[str]  # before the first prompt; two parts around a system prompt
    between: str  # a prompt and its response
    closing: str  # up to the end-of-turn token
    earlier: list[str] | None  # for a turn that another follows: those two, and what leads to the next prompt


class ChatSpec(Schema):
    model: str
    trusted: bool = False  # to run code of its own
    tokenizer: str | None  # as tokenizer.json has it; None if only transformers can load it
    special: list[str]
    eos_id: int | None
    system_prompt: str | None
    plain: TurnTemplate | None
    with_system: TurnTemplate | None
    clips: list[list[str]] | None = None  # the text before and after a row's first clip, its second...
    prompt_is_system: bool = False  # the user's turn holds only the clip
    heading: list[str] | None = None  # what an answer begins with unless it has its own, and the mark that ends that
    instructions: list[int] | None = None  # LTU's format in place of a chat, with the ids that begin a text


class _Plain(str):
    """The user's text, in which nothing is a special token."""


class ChatFormat:
    """The loss falls on each response, and on the end-of-turn token after it."""

    def __init__(self, spec: ChatSpec) -> None:
        self.spec = spec
        self._backend = RustTokenizer(spec.tokenizer) if spec.tokenizer else PythonTokenizer(spec.model, spec.trusted)
        self._ids = lru_cache(4096)(self._backend.ids)
        self._special = re.compile(f"({'|'.join(map(re.escape, spec.special)) or '(?!)'})")
        self._given, self._lead_in = lru_cache(4096)(self._spell_given), lru_cache(self._find_lead_in)
        frame = self._frame(None)
        self.before_audio = self._encode(*self._opening(None), self._around(0)[0])
        self.stop_ids = sorted({self._ids(frame.closing)[-1], *([] if spec.eos_id is None else [spec.eos_id])})

    def question(self, prompt: str) -> list[int]:
        """What generation starts from: one clip, and then the prompt."""
        pieces, asked = self.spell(Row((), (Exchange(("", prompt), ""),)))
        return pieces[0] if asked is None else [token for piece in pieces for token in piece][:asked]

    def spell(self, row: Row) -> tuple[Pieces, int | None]:
        """With the number of tokens before the response, if it is not all of the last piece."""
        exchanges, system = row.exchanges, row.system
        if row.input:
            exchanges = (exchanges[0]._replace(asked=("", f"{exchanges[0].asked[1]}\n\n{row.input}")),)
        if self.spec.prompt_is_system:
            prompt, response = one_exchange(exchanges)
            given, answer = self.pieces([Exchange(("", ""), self.without_heading(response))], prompt or system)
            if self.spec.heading:
                usual, mark = self.spec.heading
                answer = self._encode(_Plain(response.rpartition(mark)[0] or usual), mark) + answer
            return [given, answer], None
        return self.pieces(exchanges, system), None

    def pieces(self, exchanges: Sequence[Exchange], system: str | None = None) -> Pieces:
        """The lists are shared between rows, and must not be changed."""
        frame, pieces, previous, clips = self._frame(system), [], None, 0
        if len(exchanges) > 1 and frame.earlier is None:
            raise BadRowError("several turns are not supported with this LLM's chat template")
        for number, (asked, response) in enumerate(exchanges, start=1):
            earlier = frame.earlier if number < len(exchanges) else None
            between, closing, onwards = earlier or (frame.between, frame.closing, "")
            pieces += [
                self._given(system, previous, clips, asked, between),
                self._answer(self._lead_in(between, closing), between, response, closing),
            ]
            previous, clips = (closing, onwards), clips + len(asked) - 1
        return pieces

    def decode(self, ids: list[int]) -> str:
        return self.without_heading(self._backend.text([token for token in ids if token not in self.stop_ids])).strip()

    def without_heading(self, answer: str) -> str:
        return answer.rpartition(self.spec.heading[1])[2] if self.spec.heading else answer

    def _frame(self, system: str | None) -> TurnTemplate:
        frame = self.spec.plain if system is None and self.spec.system_prompt is None else self.spec.with_system
        if frame is None:
            raise BadRowError("a system prompt is not supported by this LLM's chat template")
        return frame

    def _opening(self, system: str | None) -> list[str]:
        first, *rest = self._frame(system).opening
        return [first, _Plain(self.spec.system_prompt if system is None else system), *rest] if rest else [first]

    def _around(self, clip: int) -> list[str]:
        known = self.spec.clips
        if known and clip >= len(known):
            raise BadRowError(f"over {counted(len(known), 'clip')} in a row are not supported with this chat template")
        return known[clip] if known else ["", ""]

    def _spell_given(
        self, system: str | None, previous: tuple[str, str] | None, clips: int, asked: tuple[str, ...], between: str
    ) -> list[int]:
        # A later turn is spelt after the end of the one before, since some tokenizers mark the start of a text.
        lead, repeated = (list(previous), len(self._ids(previous[0]))) if previous else (self._opening(system), 0)
        ids: list[int] = []
        for number, text in enumerate(asked[:-1], start=clips):
            before, after = self._around(number)
            ids += [*self._encode(*lead, _Plain(text), before), AUDIO]
            lead = [after]
        # Tokenizers join a space to the word after it, so it is the response's to predict.
        return (ids + self._encode(*lead, _Plain(asked[-1]), between.rstrip(" ")))[repeated:]

    def _answer(self, lead_in: str, between: str, response: str, closing: str) -> list[int]:
        """As it is spelt after `lead_in`. If a token spans the border, the prompt must stay what generation sees."""
        answer = between[len(between.rstrip(" ")) :], _Plain(response), closing
        start, whole = self._ids(lead_in), self._encode(lead_in, *answer)
        return whole[len(start) :] if whole[: len(start)] == start else self._encode(*answer)

    def _find_lead_in(self, between: str, closing: str) -> str:
        """Tokenizing is most of a data check, so a response follows no more of the template than affects it."""
        whole = between.rstrip(" ")
        short = "".join(re.findall(r"\s+\Z|\S+\Z", whole)[:1])
        alike = (
            self._answer(short, between, text, closing) == self._answer(whole, between, text, closing)
            for text in _TRIALS
        )
        return short if all(alike) else whole

    def _encode(self, *parts: str) -> list[int]:
        """As one text, except that what only looks like a special token is spelt out."""
        ids: list[int] = []
        run = ""
        for part in parts:
            if type(part) is not _Plain or not self._special.search(part):
                run += part
                continue
            for position, piece in enumerate(self._special.split(part)):
                if position % 2:
                    ids += self._ids(run) + self._ids(piece, True)
                    run = ""
                else:
                    run += piece
        return ids + self._ids(run)


class InstructionFormat(ChatFormat):
    """LTU's: the audio, and then one text, all of which is predicted but its first token."""

    def spell(self, row: Row) -> tuple[Pieces, int]:
        prompt, response = one_exchange(row.exchanges)
        if row.system is not None:
            raise BadRowError("a system prompt is not supported by this model")
        spoken = ("\n\n### Input:\n", _Plain(row.input)) if row.input else ()
        question = "### Instruction:\n", _Plain(prompt), *spoken, "\n\n### Response:\n"
        start = [AUDIO, *(self.spec.instructions or ())]
        ids = start + self._encode(*question, _Plain(response)) + self.stop_ids[:1]
        return [ids[:2], ids[2:]], len(start + self._encode(*question))


def text_format(spec: ChatSpec) -> ChatFormat:
    return ChatFormat(spec) if spec.instructions is None else InstructionFormat(spec)


def one_exchange(exchanges: Sequence[Exchange]) -> tuple[str, str]:
    asked, response = exchanges[0]
    if len(exchanges) > 1 or len(asked) != 2 or asked[0]:
        raise BadRowError("only one clip and then one question are supported by this model")
    return asked[1], response
