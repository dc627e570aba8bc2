"""Transcribe evaluation's rows, in batches."""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import GenerationConfig

from lowres.config.settings import Settings
from lowres.config.stage import Stage
from lowres.data.audio import read_clip
from lowres.data.batching import Sizes
from lowres.data.examples import clips_of
from lowres.data.index import Example
from lowres.data.predictions import prediction_record
from lowres.device.cuda import send
from lowres.models.whisper.builder import WhisperBuilder
from lowres.models.whisper.decoding import Recording, Request
from lowres.models.whisper.module import WhisperBatch
from lowres.run.folder import LabelSummary
from lowres.scoring.scorer import Scorer


class _Rows(NamedTuple):
    recordings: list[Recording]
    examples: list[Example]  # empty for a dummy batch

    def to(self, device: torch.device) -> "_Rows":
        return send(self, device)


class Transcriber:
    """Whisper's `Predictor`. Each row is decoded in its own language and task."""

    def __init__(self, builder: WhisperBuilder, stage: Stage, labels: LabelSummary | None) -> None:
        self._builder, self._labels, self._spec = builder, labels, stage.eval
        self._max_tokens = min(stage.data.max_tokens, builder.config.max_target_positions)
        self.max_rows = sys.maxsize if stage.eval.generation_metrics else 0

    @cached_property
    def _config(self) -> GenerationConfig:
        return self._builder.files.generation_config(self._builder.spec, self._labels)

    def largest_pass(self, model: nn.Module, batch: WhisperBatch) -> object:
        return self._builder.fill_kv_cache(model, batch)

    def passes(self, sizes: Sizes) -> int:
        return sizes[0] or self._max_tokens

    def longest(self, sizes: Sizes) -> Sizes:
        return self._max_tokens, 0

    def collate(self, examples: Sequence[Example], settings: Settings) -> _Rows:
        vocabulary = self._builder.files.vocabulary
        recordings = [
            self._recording(read_clip(clips_of(example)[0]), *vocabulary.header_of(example["pieces"][1]))
            for example in examples
        ]
        return _Rows(recordings, list(examples))

    def dummy_batch(self, sizes: Sizes, count: int, settings: Settings) -> _Rows:
        return _Rows([self._recording(np.zeros(1, np.float32), "en", "transcribe")] * count, [])

    def _recording(self, wave: np.ndarray, language: str, task: str) -> Recording:
        names = (language, task) if self._builder.files.vocabulary.languages else (None, None)
        return Recording(self._builder.mels(wave), *names)

    def records(self, model: nn.Module, batch: _Rows) -> list[tuple[Example, dict[str, Any]]]:
        transcripts = model(Request(batch.recordings, self._config, self._max_tokens if batch.examples else 1))
        return [
            (example, prediction_record(example, self._builder.files.text(it.tokens), complete=it.complete))
            for example, it in zip(batch.examples, transcripts, strict=False)
        ]

    def scorer(self) -> Scorer:
        return Scorer(self._spec)
