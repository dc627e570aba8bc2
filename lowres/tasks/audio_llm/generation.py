"""Answers to evaluation's rows, many at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from lowres.config.settings import Settings
from lowres.config.stage import Stage
from lowres.data.batching import Sizes
from lowres.data.examples import clips_of
from lowres.data.index import Example
from lowres.device.cuda import send
from lowres.models.batches import AudioTextBatch, Questions
from lowres.models.chat import ChatFormat
from lowres.models.composed import ComposedModel
from lowres.models.model_builder import ModelBuilder
from lowres.tasks.protocol import Collator, MetricSum
from lowres.tasks.text_metrics import compared


class Answer(NamedTuple):
    text: str
    complete: bool  # False if the token limit cut it


def answers(model: nn.Module, questions: Questions, chat: ChatFormat) -> list[Answer]:
    found = []
    for row, limit in zip(model(questions).tolist(), questions.limits, strict=True):
        end = next((at for at, token in enumerate(row[:limit]) if token in chat.stop_ids), None)
        found.append(Answer(chat.decode(row[: limit if end is None else end]), complete=end is not None))
    return found


class _Asked(NamedTuple):
    questions: Questions
    examples: list[Example]

    def to(self, device: torch.device) -> "_Asked":
        return send(self, device)


class AnswerGenerator:
    """An answer may be as long as `data.max_tokens` allows a row to be."""

    def __init__(self, task: Collator[AudioTextBatch], builder: ModelBuilder, stage: Stage) -> None:
        self._task, self._builder = task, builder
        self._max_tokens = stage.data.max_tokens
        self.metrics: Sequence[str] = stage.eval.from_answers

    def largest_pass(self, model: nn.Module, batch: AudioTextBatch) -> object:
        assert isinstance(model, ComposedModel)
        return model.fill_cache(batch)

    def longest(self, sizes: Sizes) -> Sizes:
        # The longest question may be in one batch with the longest answer.
        samples, context, _, clips = sizes
        return samples, context, self._max_tokens, clips

    def collate(self, examples: Sequence[Example], settings: Settings) -> _Asked:
        builder = self._builder
        cut = [
            {**row, "pieces": [[token for piece in row["pieces"] for token in piece][: row["asked"]]]}
            for row in examples
        ]
        texts = [row["asked"] - len(row["clips"]) for row in examples]
        lengths = [
            text + sum(builder.audio_tokens(clip.samples) for clip in clips_of(row))
            for text, row in zip(texts, examples, strict=True)
        ]
        room = (builder.llm.max_positions or 2**31) - max(lengths)
        limits = [max(1, min(self._max_tokens - text, room)) for text in texts]
        rows = self._task.collate(cut, settings.changed(packing=False))
        return _Asked(Questions(rows, lengths, limits, builder.chat.stop_ids), list(examples))

    def dummy_batch(self, sizes: Sizes, count: int, settings: Settings) -> _Asked:
        rows = self._task.dummy_batch(sizes, count, settings.changed(packing=False))
        lengths = [rows.input_ids.shape[1]] * count
        return _Asked(Questions(rows, lengths, [1] * count, self._builder.chat.stop_ids), [])

    def records(self, model: nn.Module, batch: _Asked) -> list[dict[str, Any]]:
        return [
            {name: example[name] for name in ("file", "row", "prompt", "reference")}
            | {
                "audio": [clip.path for clip in clips_of(example)],
                "prediction": answer.text,
                "complete": answer.complete,
            }
            for example, answer in zip(
                batch.examples, answers(model, batch.questions, self._builder.chat), strict=False
            )
        ]

    def score(self, record: dict[str, Any]) -> dict[str, MetricSum]:
        tallies = compared(self._builder.chat.without_heading(record["reference"]), record["prediction"])
        return {name: tallies[name] for name in self.metrics}
