"""Generate answers for evaluation's rows, in batches."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from lowres.config.limits import MAX_TRACED_TOKENS
from lowres.config.settings import Settings
from lowres.config.stage import Stage
from lowres.data.batching import Sizes
from lowres.data.examples import clips_of
from lowres.data.index import Example
from lowres.data.predictions import prediction_record
from lowres.device.cuda import send
from lowres.errors import LowresError
from lowres.models.batches import AudioTextBatch, Questions
from lowres.models.chat import ChatFormat
from lowres.models.composed import ComposedModel
from lowres.models.model_builder import ModelBuilder
from lowres.scoring.scorer import Scorer
from lowres.tasks.protocol import Collator


class Answer(NamedTuple):
    text: str
    complete: bool  # False if the token limit cut it


def answers(model: nn.Module, questions: Questions, chat: ChatFormat) -> list[Answer]:
    found = []
    for row, limit in zip(model(questions).tolist(), questions.limits, strict=True):
        end = next((at for at, token in enumerate(row[:limit]) if token in chat.stop_ids), None)
        found.append(Answer(chat.decode(row[: limit if end is None else end]), complete=end is not None))
    return found


class _GenerationBatch(NamedTuple):
    questions: Questions
    examples: list[Example]

    def to(self, device: torch.device) -> "_GenerationBatch":
        return send(self, device)


class AnswerGenerator:
    """The audio-LLM's `Predictor`. A prompt and its answer together may have up to `data.max_tokens` text tokens."""

    def __init__(self, task: Collator[AudioTextBatch], builder: ModelBuilder, stage: Stage) -> None:
        self._task, self._builder, self._spec = task, builder, stage.eval
        self._max_tokens = stage.data.max_tokens
        self.max_rows = sys.maxsize if stage.eval.generation_metrics else 0

    def largest_pass(self, model: nn.Module, batch: AudioTextBatch) -> object:
        assert isinstance(model, ComposedModel)
        return model.fill_kv_cache(batch)

    def passes(self, sizes: Sizes) -> int:
        _, _, targets, _ = sizes
        return targets

    def longest(self, sizes: Sizes) -> Sizes:
        # The longest question may be in one batch with the longest answer.
        samples, context, _, clips = sizes
        answer = min(self._max_tokens, self._builder.llm.max_positions or self._max_tokens)
        if answer > MAX_TRACED_TOKENS:
            raise LowresError(
                f"`data.max_tokens` is over the limit of {MAX_TRACED_TOKENS:,} for a generated answer",
                key="data.max_tokens",
                fix="lower it, or set `eval.metrics: loss`",
            )
        return samples, context, answer, clips

    def collate(self, examples: Sequence[Example], settings: Settings) -> _GenerationBatch:
        builder = self._builder
        prompts = [
            {**row, "pieces": [[token for piece in row["pieces"] for token in piece][: row["asked"]]]}
            for row in examples
        ]
        text_lengths = [row["asked"] - len(row["clips"]) for row in examples]
        lengths = [
            text + sum(builder.audio_tokens(clip.samples) for clip in clips_of(row))
            for text, row in zip(text_lengths, examples, strict=True)
        ]
        room = (builder.llm.max_positions or 2**31) - max(lengths)
        limits = [max(1, min(self._max_tokens - text, room)) for text in text_lengths]
        rows = self._task.collate(prompts, settings.changed(packing=False))
        return _GenerationBatch(Questions(rows, lengths, limits, builder.chat.stop_ids), list(examples))

    def dummy_batch(self, sizes: Sizes, count: int, settings: Settings) -> _GenerationBatch:
        rows = self._task.dummy_batch(sizes, count, settings.changed(packing=False))
        lengths = [rows.input_ids.shape[1]] * count
        return _GenerationBatch(Questions(rows, lengths, [1] * count, self._builder.chat.stop_ids), [])

    def records(self, model: nn.Module, batch: _GenerationBatch) -> list[tuple[Example, dict[str, Any]]]:
        generated = answers(model, batch.questions, self._builder.chat)
        return [
            (example, prediction_record(example, answer.text, complete=answer.complete))
            for example, answer in zip(batch.examples, generated, strict=False)
        ]

    def scorer(self) -> Scorer:
        return Scorer(self._spec, self._builder.chat.without_heading)
