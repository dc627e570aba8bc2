"""Tokenize a codec LM's rows, and check their length against the stage's limits. Imports no torch."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lowres.config.schema import Schema
from lowres.config.stage import DataSpec
from lowres.data.audio import SAMPLE_RATE, Clip
from lowres.data.checking import CheckedData, check
from lowres.data.examples import Tokens
from lowres.data.index import Example
from lowres.data.rows import BadRowError, Reading, Row
from lowres.files.stamps import digest
from lowres.models.chat import AUDIO
from lowres.models.codecs.vocabulary import CodecVocabulary
from lowres.models.token_backends import PythonTokenizer, RustTokenizer

if TYPE_CHECKING:
    from lowres.models.codec_lm import CodecLmBuilder


class PromptRules(Schema):
    """All that is needed from the models to tokenize a row and check its length."""

    vocabulary: CodecVocabulary
    positions: int | None
    tokenizer: str | None  # the text of tokenizer.json; None if only transformers can load the tokenizer
    source: tuple[str, bool, list[str], int] | None  # in that case, the arguments of `PythonTokenizer`

    @classmethod
    def of(cls, builder: "CodecLmBuilder") -> "PromptRules":
        llm, backend = builder.llm, getattr(builder.tokenizer.stock, "backend_tokenizer", None)
        return cls(
            vocabulary=builder.vocabulary,
            positions=llm.max_positions,
            tokenizer=backend and backend.to_str(),
            source=None if backend else (llm.source.name, llm.source.trusted, builder.spec.new_tokens, llm.rows),
        )

    def backend(self) -> RustTokenizer | PythonTokenizer:
        return PythonTokenizer(*self.source) if self.source else RustTokenizer(self.tokenizer or "")

    def check(self, spec: DataSpec, split: Literal["train", "eval"], earlier: Path | None = None) -> CheckedData:
        key = digest([self.model_dump(), spec.max_tokens])
        data = check(spec, split, Prompter(self, spec), key, earlier=earlier)
        seconds = (self.positions or math.inf) / self.vocabulary.count_codes(100 * SAMPLE_RATE) * 100
        return replace(data, limits={"data.max_seconds": seconds, "data.max_tokens": self.positions or math.inf})

    def spelling(self) -> Callable[[list[int]], str]:
        """Return a function that spells out token ids, special ones included."""
        return partial(self.vocabulary.spell, text_of=self.backend().text)

    def at_speed(self, example: dict[str, Any], _: float) -> Example | None:
        """Count the targets of an example whose clip has a new speed, unless the LLM now has too few positions."""
        targets = self.vocabulary.count_codes(example["samples"]) + len(example["pieces"][1]) - 1
        return example | {"targets": targets} if example["context"] + targets <= (self.positions or math.inf) else None


class Prompter:
    """Tokenizes rows. Their pieces are the prompt and the targets, in which `AUDIO` stands for the clip's codes."""

    features_shape = None
    reading = Reading(transcripts=True, labels=("speaker",))

    def __init__(self, rules: PromptRules, spec: DataSpec) -> None:
        self._rules, self._spec = rules, spec

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_backend"}

    @cached_property
    def _backend(self) -> RustTokenizer | PythonTokenizer:
        return self._rules.backend()

    def __call__(self, row: Row, clips: Sequence[Clip]) -> Tokens:
        if len(clips) != 1 or len(row.exchanges) != 1:
            raise BadRowError("a model that makes audio takes one clip and one text in a row")
        vocabulary, spec, positions = self._rules.vocabulary, self._spec, self._rules.positions or math.inf
        prompt = prompt_ids(vocabulary, self._backend, row.exchanges[0].response, row.speaker)
        # A clip that was cut gets no end token, which would teach the model to stop in the middle.
        end = [] if row.is_cut else [vocabulary.mark("end")]
        targets, too_long, needs = vocabulary.count_codes(clips[0].samples) + len(end), None, len(prompt)
        if len(prompt) + targets > positions:
            too_long = f"its text and audio have {len(prompt) + targets} tokens, and the LLM has {positions} positions"
            too_long, needs = f"{too_long}; a second takes fewer with a lower `model.codebooks`", sys.maxsize
        elif len(prompt) > spec.max_tokens:
            too_long = f"the text has {len(prompt)} tokens, marks included, and `data.max_tokens` is {spec.max_tokens}"
        if too_long and spec.too_long == "truncate":
            raise BadRowError(f"{too_long}; only `data.max_seconds` truncates a row of this model")
        return Tokens([prompt, [AUDIO, *end]], len(prompt), targets, 1, len(prompt), too_long, needs)


def prompt_ids(
    vocabulary: CodecVocabulary, backend: RustTokenizer | PythonTokenizer, text: str, speaker: str | None
) -> list[int]:
    """Tokenize a text and its speaker. What looks like a special token in them is read as ordinary text."""
    speaker_ids, text_ids = (backend.ids(it.strip(), plain=True) for it in (speaker or "", text))
    if (last := max(speaker_ids + text_ids, default=0)) >= vocabulary.first:
        token = backend.text([last])
        raise BadRowError(f"its token `{token}` is beyond the LLM's embeddings; add it to `model.new_tokens`")
    return vocabulary.prompt(speaker_ids, text_ids)
