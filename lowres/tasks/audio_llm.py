"""The main task: answer a prompt about a clip."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path

import torch
from torch import Tensor, nn

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, Stage
from lowres.data.audio import SAMPLE_RATE, read_audio
from lowres.data.batching import Sizes
from lowres.data.clips import max_samples
from lowres.data.index import CheckedData, Example
from lowres.errors import LowresError
from lowres.models.blueprint import Blueprint
from lowres.models.chat import Turn
from lowres.models.composed import AudioTextBatch, ComposedModel
from lowres.tasks.audio_llm_data import read_examples
from lowres.tasks.protocol import Tally


class AudioLlmTask:
    """An example's sizes are its audio samples, its tokens before the response, and those of the response."""

    def __init__(self, stage: Stage, lora: LoraSpec | None) -> None:
        self._stage = stage
        self.blueprint = Blueprint(stage.model, lora)
        limit = self.blueprint.encoder.max_samples
        if limit and max_samples(stage.data) > limit:
            raise LowresError(
                f"`data.max_seconds` is over the {limit / SAMPLE_RATE:g} s that this encoder can hear",
                key="data.max_seconds",
                fix=f"set it to {limit / SAMPLE_RATE:g} or less, or use a wav2vec2-family encoder, which has no limit",
            )

    def read(self, source: Path) -> CheckedData:
        return read_examples(source, self._stage.data, self.blueprint)

    def build(self, settings: Settings, device: torch.device) -> nn.Module:
        return self.blueprint.build(settings, self._stage.train, self._stage.seed, device)

    def sizes(self, example: Example) -> Sizes:
        context = len(self.blueprint.chat.before_audio) + len(example["prompt_ids"])
        return example["samples"], context, self.count_targets(example)

    def possible_sizes(self) -> list[Sizes]:
        data, shares = self._stage.data, [eighths / 8 for eighths in range(1, 9)]
        # At worst, all of a row's text is the response.
        return [
            (ceil(max_samples(data) * audio), 0, ceil(data.max_tokens * text)) for audio in shares for text in shares
        ]

    def against_limits(self, sizes: Sizes) -> dict[str, float]:
        samples, context, targets = sizes
        return {"data.max_seconds": ceil(samples * 100 / SAMPLE_RATE) / 100, "data.max_tokens": context + targets}

    def count_targets(self, example: Example) -> int:
        return len(example["response_ids"])

    def collate(self, examples: Sequence[Example]) -> AudioTextBatch:
        waves = [read_audio(Path(example["audio"]), max_samples(self._stage.data)) for example in examples]
        turns = [Turn(example["prompt_ids"], example["response_ids"]) for example in examples]
        features = self.blueprint.encoder.features(waves)
        return self.blueprint.batch(features, [len(wave) for wave in waves], self.blueprint.chat.before_audio, turns)

    def dummy_batch(self, sizes: Sizes, count: int) -> AudioTextBatch:
        samples, context, targets = sizes
        turn = Turn([0] * context, [0] * targets)
        features = self.blueprint.encoder.blank_features(count, samples)
        return self.blueprint.batch(features, [samples] * count, [], [turn] * count)

    def loss(self, model: nn.Module, batch: AudioTextBatch) -> Tensor:
        return model(batch)

    def metrics(self, model: nn.Module, batch: AudioTextBatch) -> dict[str, Tally]:
        return {"loss": Tally(self.loss(model, batch), len(batch.target_ids))}

    def predict(self, model: nn.Module, batch: AudioTextBatch) -> object:
        assert isinstance(model, ComposedModel)
        return model.fill_cache(batch)
