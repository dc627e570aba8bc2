"""Tokenize the audio-LLM's rows, and check their length against the stage's limits. Imports no torch."""

import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lowres.config.schema import Schema
from lowres.config.stage import DataSpec
from lowres.data.audio import SAMPLE_RATE, Clip
from lowres.data.checking import CheckedData, check
from lowres.data.examples import Tokens, clips_of
from lowres.data.index import Example
from lowres.data.problems import Kind
from lowres.data.rows import BadRowError, Reading, Row
from lowres.files.stamps import digest
from lowres.models.chat import AUDIO, ChatFormat, ChatSpec, Pieces, text_format

if TYPE_CHECKING:
    from lowres.models.model_builder import ModelBuilder


class TextRules(Schema):
    """All that is needed from the model to tokenize a row and check its length."""

    chat: ChatSpec
    positions: int | None
    most_samples: list[int]  # the samples of the longest clip that gives 0, 1, 2... audio tokens, up to `positions`
    features_shape: list[int] | None = None
    window_samples: int | None = None  # of the longest clip that the encoder takes

    @classmethod
    def of(cls, builder: "ModelBuilder", spec: DataSpec) -> "TextRules":
        lengths = range(1, round(spec.max_seconds * SAMPLE_RATE) + 1)
        # `data.max_seconds` may be huge, but no clip of more tokens than the LLM has positions can be used.
        most_tokens = min(builder.audio_tokens(lengths[-1]), builder.llm.max_positions or 0)
        counts = range(1, most_tokens + 2)
        max_samples = [bisect_left(lengths, count, key=builder.audio_tokens) for count in counts]
        return cls(
            chat=builder.chat.spec,
            positions=builder.llm.max_positions,
            most_samples=max_samples,
            features_shape=builder.encoder.features_shape,
            window_samples=builder.encoder.max_samples,
        )

    def check(self, spec: DataSpec, split: Literal["train", "eval"], earlier: Path | None = None) -> CheckedData:
        text_format(self.chat).require_rows_for_template()
        # The model's name is left out of the digest, so that stages with copies of one tokenizer share their index.
        content = self.model_dump(exclude={"chat": {"model"}} if self.chat.tokenizer else None)
        data = check(spec, split, _RowTokenizer(self, spec), digest([content, spec.max_tokens]), earlier=earlier)
        seconds = self.window_samples / SAMPLE_RATE if self.window_samples else math.inf
        return replace(data, limits={"data.max_seconds": seconds, "data.max_tokens": self.positions or math.inf})

    def spelling(self) -> Callable[[list[int]], str]:
        """Return a function that spells out token ids, special ones included."""
        return text_format(self.chat).spell

    def positions_left(self, clips: Sequence[Clip]) -> float:
        """Return how many text tokens the LLM can take beside these clips."""
        left = self.positions or math.inf
        for clip in clips:
            left -= bisect_left(self.most_samples, clip.samples)
        return left

    def at_speed(self, example: dict[str, Any], _: float) -> Example | None:
        """Return an example whose clips have a new speed, unless the LLM now has too few positions for it."""
        clips = clips_of(example)
        return example if sum(map(len, example["pieces"])) - len(clips) <= self.positions_left(clips) else None


class _RowTokenizer:
    def __init__(self, rules: TextRules, spec: DataSpec) -> None:
        self._rules, self.reading = rules, Reading(transcripts=bool(rules.chat.transcription))
        self.features_shape = rules.features_shape
        self._max_tokens = spec.max_tokens
        self._truncates = spec.too_long == "truncate"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_chat"}

    @cached_property
    def _chat(self) -> ChatFormat:
        return text_format(self._rules.chat)

    def __call__(self, row: Row, clips: Sequence[Clip]) -> Tokens:
        chat = self._chat
        as_written = self._tokens(*chat.tokenize(row, as_written=True), clips)
        if lead := chat.lead(row.system):  # it is no part of the data, so it stays out of the data's fingerprint
            as_written = as_written._replace(targets_as_written=as_written.targets - len(lead))
        if chat.is_plain(row):
            return as_written
        warnings: list[tuple[str, Kind]] = []
        if spelt_out := chat.spelt_out(row):
            warnings.append((f"its text holds {', '.join(f'`{token}`' for token in spelt_out)}", "spelt_out"))
        if chat.loses_words(row):
            warnings.append(("the chat template leaves out some of its text", "left_out"))
        tokens = self._tokens(*chat.tokenize(row), clips)
        return tokens._replace(warnings=warnings, targets_as_written=as_written.targets - len(lead))

    def _tokens(self, pieces: Pieces, asked: int | None, clips: Sequence[Clip]) -> Tokens:
        if token := self._chat.token_without_row(pieces):
            raise BadRowError(f"its token `{token}` is beyond the LLM's embeddings; add it to `model.new_tokens`")
        context, targets = _lengths(pieces)
        length, left = context + targets - len(clips), self._rules.positions_left(clips)
        too_long, needs = None, length if length <= left else sys.maxsize
        if length > (limit := min(left, self._max_tokens)):
            cause = f"`data.max_tokens` is {limit}"
            if left < self._max_tokens:
                cause = f"the LLM's {self._rules.positions} positions leave {max(left, 0)} beside the audio"
            too_long = f"the text has {length} tokens, chat template included, and {cause}"
            if self._truncates and not (pieces := _truncated(pieces, int(limit))):
                raise BadRowError(f"{too_long}: truncating would leave no response")
            context, targets = _lengths(pieces)
        kept = sum(piece.count(AUDIO) for piece in pieces[::2]) if too_long else len(clips)
        opening = self._chat.before_audio
        # The memory plan assumes that rows share the opening, so a row with a different one counts both.
        unshared = 0 if pieces[0][: len(opening)] == opening else len(opening)
        asked = context + targets - len(pieces[-1]) if asked is None else min(asked, context + targets)
        return Tokens(pieces, context - kept + unshared, targets, kept, asked, too_long, needs)


def _lengths(pieces: Pieces) -> tuple[int, int]:
    """Count the context and the targets. Most rows have one piece of each."""
    if len(pieces) == 2:
        return len(pieces[0]), len(pieces[1])
    return sum(map(len, pieces[::2])), sum(map(len, pieces[1::2]))


def _truncated(pieces: Pieces, limit: int) -> Pieces:
    """Cut responses to fit `limit`. A cut one gets no end token, which would teach the model to stop mid-answer."""
    kept = []
    for context, response in zip(pieces[::2], pieces[1::2], strict=True):
        limit -= len(context) - context.count(AUDIO)
        if limit <= 0:
            break
        kept += [context, response[:limit]]
        limit -= len(response)
    return kept
