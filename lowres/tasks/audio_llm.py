"""The main task: answer a prompt about a clip."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path

import torch
from torch import Tensor, nn

from lowres.config.locations import shown
from lowres.config.settings import Dtype, Settings
from lowres.config.stage import LoraSpec, Stage
from lowres.data.audio import SAMPLE_RATE, read_audio
from lowres.data.batching import Kinship, Sizes
from lowres.data.clips import max_samples
from lowres.data.index import CheckedData, Example
from lowres.errors import LowresError
from lowres.models.batches import AudioTextBatch
from lowres.models.blueprint import Blueprint
from lowres.models.chat import Turn
from lowres.models.composed import ComposedModel
from lowres.tasks.audio_llm_data import read_examples
from lowres.tasks.cached_frames import CachedFrames
from lowres.tasks.protocol import Tally


class AudioLlmTask:
    """An example's sizes are its audio samples, its tokens before the response, and those of the response."""

    def __init__(self, stage: Stage, lora: LoraSpec | None) -> None:
        self._stage = stage
        self.blueprint = Blueprint(stage.model, lora)
        self._caches: dict[Dtype, CachedFrames] = {}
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

    def unsupported(self) -> dict[str, str]:
        reason = self.blueprint.llm.why_not_packed
        return {"packing": f"{reason}, so rows are grouped by length and padded"} if reason else {}

    def cache(self, settings: Settings) -> CachedFrames | None:
        if not settings.encoder_cache:
            return None
        unopened = CachedFrames(self.blueprint, settings.dtype, max_samples(self._stage.data))
        return self._caches.setdefault(settings.dtype, unopened)

    def sizes(self, example: Example) -> Sizes:
        context = len(self.blueprint.chat.before_audio) + len(example["prompt_ids"])
        return example["samples"], context, self.count_targets(example)

    def kinship(self, example: Example) -> Kinship:
        return Kinship(example["audio"], (0, *self.sizes(example)[1:]))

    def possible_sizes(self) -> list[Sizes]:
        data, shares = self._stage.data, [eighths / 8 for eighths in range(1, 9)]
        # At worst, all of a row's text is the response.
        return [
            (ceil(max_samples(data) * audio), 0, ceil(data.max_tokens * text)) for audio in shares for text in shares
        ]

    def against_limits(self, sizes: Sizes) -> dict[str, float]:
        samples, context, targets = sizes
        return {"data.max_seconds": ceil(samples * 100 / SAMPLE_RATE) / 100, "data.max_tokens": context + targets}

    def describe(self, example: Example) -> str:
        samples, context, targets = self.sizes(example)
        lengths = f"{samples / SAMPLE_RATE:.2f} s, {context + targets} tokens"
        return f"row {example.get('row', '?')} ({shown(Path(example['audio']))}, {lengths})"

    def count_targets(self, example: Example) -> int:
        return len(example["response_ids"])

    def collate(self, examples: Sequence[Example], settings: Settings) -> AudioTextBatch:
        blueprint = self.blueprint
        distinct = {example["audio"]: example for example in examples}
        if cache := self.cache(settings):
            clips = blueprint.encoded([cache.frames(example) for example in distinct.values()])
        else:
            clips = blueprint.heard([read_audio(Path(audio), max_samples(self._stage.data)) for audio in distinct])
        numbers = {audio: number for number, audio in enumerate(distinct)}
        turns = [(numbers[row["audio"]], Turn(row["prompt_ids"], row["response_ids"])) for row in examples]
        return blueprint.batch(clips, blueprint.chat.before_audio, turns, settings)

    def dummy_batch(self, sizes: Sizes, count: int, settings: Settings) -> AudioTextBatch:
        """Its rows share what all real rows do, the opening, and no more."""
        samples, context, targets = sizes
        # With no context there may be no tokenizer either.
        opening = min(context, len(self.blueprint.chat.before_audio)) if context else 0
        turn = Turn([0] * (context - opening), [0] * targets)
        clips = self.blueprint.blank_clips(count, samples, settings)
        return self.blueprint.batch(clips, [0] * opening, [(clip, turn) for clip in range(count)], settings)

    def loss(self, model: nn.Module, batch: AudioTextBatch) -> Tensor:
        return model(batch)

    def metrics(self, model: nn.Module, batch: AudioTextBatch) -> dict[str, Tally]:
        return {"loss": Tally(self.loss(model, batch), len(batch.target_ids))}

    def predict(self, model: nn.Module, batch: AudioTextBatch) -> object:
        assert isinstance(model, ComposedModel)
        return model.fill_cache(batch)
